"""Runs a compiled graph step by step, and tells the memory what each step needs."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from types import CodeType
from typing import Any

import torch

from ... import _native
from ..._base import torch_private
from ..._base.tensors import Role, has_other_holders, is_dense
from ..._pager.pager import Pager
from ..saved import saved_behind
from ..saver import Saver
from .program import RESULT, SCOPES, Program, Step

#: Takes weights, a key, and whether they may be written to. They stay while the result lives.
HoldWeights = Callable[[Sequence[torch.Tensor], int, bool], object]


class Run:
    """One call. A variable whose tensor may leave holds a stand-in until a step uses it."""

    def __init__(
        self,
        pager: Pager,
        saver: Saver,
        hold_weights: HoldWeights,
        weights: Sequence[torch.Tensor],
        written: Collection[int],
    ) -> None:
        """`written` has the ids of the inputs that the graph changes."""
        self._memory, self._saver, self._hold_weights = pager.memory, saver, hold_weights
        self._weights, self._written = {id(weight): weight for weight in weights}, written
        self._inputs: set[int] = set()
        self._lasting_holds: list[object] = []
        self._hold: object = None

    def all_at_once(self, call: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        inputs[:] = map(self._present, inputs)
        try:
            self._hold_for(inputs)
            return call(inputs)
        finally:
            self._hold = None

    def in_steps(
        self,
        program: Program,
        variables: dict[str, Any],
        inputs: list[Any],
        finish: Callable[[int, list[Any]], None],
    ) -> tuple[Any, ...]:
        """`finish(index, results)` may replace a result, which nothing else then refers to."""
        self._inputs = {id(value) for value in inputs if isinstance(value, torch.Tensor)}
        results: list[Any] = [None] * program.result_count
        try:
            with ExitStack() as variables[SCOPES]:
                variables[program.parameter] = inputs
                for step in program.steps:
                    self._take(step, variables)
                    if step.result_index is not None:
                        results[step.result_index] = variables.pop(RESULT)
                        finish(step.result_index, results)
            return tuple(results)
        finally:  # even while a traceback keeps this frame alive
            self._hold = None
            for holders in (self._lasting_holds, variables, results):
                holders.clear()

    def _take(self, step: Step, variables: dict[str, Any]) -> None:
        for name in step.uses:
            variables[name] = self._present(variables[name])
        if self._weights and step.uses:
            self._hold_for([variables[name] for name in step.uses])
            if step.hands_on:
                self._lasting_holds.append(self._hold)
        (_execute_alone if step.races else exec)(step.code, variables)
        for name in step.finished:
            del variables[name]
        for name in step.idle:
            value: Any = variables.get(name)
            if self._is_own(value) and (saved := self._saver.keep(value)):
                variables[name] = saved.stand_in(checked=False)

    def _present(self, value: Any) -> Any:
        if not (found := saved_behind(value)):
            return value
        saved, checked = found
        tensor = self._saver.give_back(saved, checked=checked)
        self._memory.expect_writes(tensor)  # the compiler reuses what it has finished with
        return tensor

    def _weight_of(self, value: object) -> torch.Tensor | None:
        if (weight := self._weights.get(id(value))) is not None or type(value) is not torch.Tensor:
            return weight
        return self._weights.get(id(torch_private.view_base(value)))

    def _is_own(self, value: Any) -> bool:
        is_tensor = type(value) is torch.Tensor and not value.is_meta
        return is_tensor and id(value) not in self._inputs and self._weight_of(value) is None

    def _hold_for(self, values: list[Any]) -> None:
        """Until the next such hold, since this step may only make a view for the next."""
        weights = [weight for weight in map(self._weight_of, values) if weight is not None]
        if weights:
            self._saver.let_go()
            write = any(id(weight) in self._written for weight in weights)
            self._hold = self._hold_weights(weights, id(weights[0]) + 6, write)

    def save(self, index: int, results: list[Any]) -> None:
        """Autograd is about to save this result."""
        if isinstance(results[index], torch.Tensor) and (saved := self._saver.keep(results[index])):
            results[index] = saved.stand_in(checked=True)

    def page_gradient(self, index: int, results: list[Any], weight: torch.Tensor) -> None:
        """Autograd gets this result only together with all the others."""
        if not (self._memory.is_movable(results[index]) and is_dense(results[index])):
            return
        gradient = results[index] = results[index].data  # a view's base would not follow
        # It is added to a gradient that the weight has already, so the two need different names.
        key = id(weight) + 4 * (weight.grad is not None)
        if has_other_holders(gradient) or not self._memory.declare(gradient, Role.GRADIENT, key):
            gradient = results[index] = gradient.clone()
        vars(gradient)["_ebbtide_may_leave"] = True
        self._memory.gradient_ready(gradient, key)


def _execute_alone(code: CodeType, variables: dict[str, Any]) -> None:
    """On one thread. That is one of the orders that several could take, and always the same."""
    depth = _native.limit_teams(0)
    try:
        exec(code, variables)
    finally:
        _native.limit_teams(depth)
