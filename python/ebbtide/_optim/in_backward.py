"""Updates each weight during backward, as soon as its gradient is complete.

Nothing stays on the weights. Each backward pass is intercepted as it starts, which is also where a
loop that cannot be right is refused, and its graph gets hooks for that pass alone. Where an early
update might be wrong, the gradient waits: for the end of the pass, or else for `step()`.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.distributed as dist

from .._base import torch_private
from .._base.errors import Error
from .._base.patches import replace_for_good, wrapped
from .._base.tensors import Activity, has_other_holders, tensors_in
from .._device.interrupts import Uninterrupted
from .._pager import guard, paging, recovery
from . import graph

#: A parameter, after its group.
Member = tuple[dict[str, Any], torch.Tensor]

_OPTION = "AdamW(in_backward=True)"
_SECOND_BACKWARD = (
    f"{_OPTION} has updated the weights in one backward pass, and cannot add another's gradients: "
    "sum the losses and call backward() once before each step(), or leave the option out"
)


class Optimizer(Protocol):
    param_groups: list[dict[str, Any]]

    def _settings(self) -> list[object]:
        """For each group, all that its updates depend on. Raises if any is invalid."""

    def _update_now(self, members: list[Member]) -> None: ...


@dataclass
class Step:
    """What backward has done since an optimizer's last `step()`."""

    updated: set[int] = field(default_factory=set)
    settings: list[object] = field(default_factory=list)
    may_update_early: bool = True
    #: The parameters that would have a gradient still, had it not been dropped.
    dropped: set[int] = field(default_factory=set)
    keeps_zeros: bool = False


_steps: weakref.WeakKeyDictionary[Optimizer, Step] = weakref.WeakKeyDictionary()


# The optimizer's calls. For one that has not enrolled, they do nothing.


def enroll(optimizer: Optimizer) -> None:
    """Also forgets a step that has begun."""
    _intercept()
    _steps[optimizer] = Step()


def before_step(optimizer: Optimizer) -> None:
    if (step := _steps.get(optimizer)) is None:
        return
    if any(id(p) in step.updated and p.grad is not None for _, p in _members(optimizer)):
        raise Error(f"{_OPTION} has updated a weight that has since been given another gradient")
    if step.updated and step.settings != optimizer._settings()[: len(step.settings)]:
        step.updated.clear()
        raise Error(
            f"{_OPTION} has made this step with the hyperparameters that backward found, and they "
            "have changed since: step the scheduler after optimizer.step(), or before backward()"
        )
    for _, parameter in _members(optimizer) if step.keeps_zeros else ():
        key = id(parameter)
        if key in step.dropped and key not in step.updated and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)


def after_step(optimizer: Optimizer) -> None:
    if step := _steps.get(optimizer):
        _drop_gradients(step, _members(optimizer))
        step.updated.clear()


def before_zeroing(optimizer: Optimizer, set_to_none: bool) -> None:
    if (step := _steps.get(optimizer)) is None:
        return
    if step.updated:
        raise Error(
            f"{_OPTION} has applied these gradients already, so zero_grad() cannot discard them: "
            "call step() after each backward pass that reaches its parameters"
        )
    step.keeps_zeros = not set_to_none
    if set_to_none:
        step.dropped.clear()


def refuse_clipping(parameters: Iterable[torch.Tensor]) -> None:
    if _steps and not _owners().keys().isdisjoint(map(id, parameters)):
        raise Error(
            f"{_OPTION} keeps no gradients, so they cannot be clipped and have no norm: leave out "
            "the clipping, or the option"
        )


def _members(optimizer: Optimizer) -> list[Member]:
    return [(group, p) for group in optimizer.param_groups for p in group["params"]]


def _owners() -> dict[int, list[tuple[Optimizer, Member]]]:
    owners: dict[int, list[tuple[Optimizer, Member]]] = {}
    for optimizer in list(_steps):
        for member in _members(optimizer):
            owners.setdefault(id(member[1]), []).append((optimizer, member))
    return owners


def _drop_gradients(step: Step, members: list[Member]) -> None:
    for _, parameter in members:
        if parameter.grad is not None:
            step.dropped.add(id(parameter))
            parameter.grad = None


# PyTorch's calls


@functools.cache
def _intercept() -> None:
    replace_for_good(*torch_private.BACKWARD_ENTRY, _run_backward)
    replace_for_good(torch.amp.GradScaler, "scale", _scale)
    # Programs have imported these by now, so what changes is the function inside each.
    for function in (torch.nn.utils.clip_grads_with_norm_, torch.nn.utils.clip_grad_value_):
        cell = torch_private.no_grad_cell(function)
        cell.cell_contents = wrapped(cell.cell_contents, _clip)


def _clip(stock: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    refuse_clipping(parameters)
    return stock(parameters, *args, **kwargs)


@torch_private.disable_dynamo
def _scale(stock: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    if _steps and scaler.is_enabled():
        if not isinstance(outputs, torch.Tensor | list | tuple) and isinstance(outputs, Iterable):
            outputs = list(outputs)
        if not _owners().keys().isdisjoint(graph.read(tensors_in([outputs])).accumulators):
            raise Error(
                f"{_OPTION} cannot work with a GradScaler, which must see all gradients before "
                "any is applied: train in bf16, or leave the option out"
            )
    return stock(scaler, outputs)


@torch_private.disable_dynamo
def _run_backward(stock: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(stock, roots, *args, **kwargs)
    if not (_steps and kwargs.get("accumulate_grad")):
        return run()
    if dist.is_available() and dist.is_initialized():
        message = (
            f"{_OPTION} updates in step() after all: under torch.distributed a gradient is not "
            "complete until the ranks have exchanged it."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return run()
    _, _, create_graph, inputs = args[:4]
    backward = _Backward(graph.read(roots), inputs)
    backward.check(create_graph)
    if torch_private.in_backward():  # the pass around this one may add to the same gradients
        for step in backward.steps.values():
            step.may_update_early = False
        return run()
    return backward.run(run) if backward.steps else run()


class _Patient(Uninterrupted):
    """The first Ctrl-C waits, and a second one does not."""

    def _defer(self, *details: object) -> None:
        self.heed()
        super()._defer(*details)


class _Backward:
    """One backward pass. It is also the `Keeper` of the weights that it has updated."""

    def __init__(self, found: graph.Graph, inputs: Iterable[Any]) -> None:
        self._graph, self._owners = found, _owners()
        self._reached = self._owners.keys() & found.accumulators.keys()
        if inputs:
            leaves = (getattr(getattr(x, "node", None), "variable", x) for x in inputs)
            self._reached &= set(map(id, leaves))
        self.steps = {
            optimizer: _steps[optimizer]
            for key in self._reached
            for optimizer, _ in self._owners[key]
        }
        self._until_all_are_updated, self._until_the_engine_returns = ExitStack(), ExitStack()

    def check(self, create_graph: bool) -> None:
        if self.steps and create_graph:
            raise Error(
                f"{_OPTION} keeps no gradients to differentiate: use torch.autograd.grad for "
                "those, in place of backward(create_graph=True)"
            )
        for optimizer, step in self.steps.items():
            if not torch_private.in_backward():
                recovery.check_sound(parameter for _, parameter in _members(optimizer))
                repeats = bool(step.updated)
            else:
                repeats = not step.updated.isdisjoint(self._reached)
            if repeats:
                raise Error(_SECOND_BACKWARD)

    def run(self, run_engine: Callable[[], Any]) -> Any:
        for optimizer, step in self.steps.items():
            step.settings = optimizer._settings()
            step.may_update_early = not self._graph.is_reentrant
        with _Patient(), self._until_all_are_updated:
            try:
                with self._until_the_engine_returns:
                    self._hook_accumulators()
                    result = run_engine()
                self._update_the_rest()
            except BaseException:
                for step in self.steps.values():
                    step.updated.clear()  # they are spoiled, and a load must be able to undo that
                raise
        return result

    def _hook_accumulators(self) -> None:
        for key in self._reached - self._graph.added:
            if len(self._owners[key]) == 1:
                hook = functools.partial(self._after_accumulating, *self._owners[key][0])
                handle = self._graph.accumulators[key].register_hook(hook)
                self._until_the_engine_returns.callback(handle.remove)

    def _after_accumulating(self, optimizer: Optimizer, member: Member, *_: object) -> None:
        parameter = member[1]
        if not self.steps[optimizer].may_update_early or parameter.grad is None:
            return
        if not _is_sole_holder(parameter):  # such as a detached copy that backward has yet to read
            return
        with _in_place(parameter):
            self._update(optimizer, [member])
        if paging.pager:
            self._until_the_engine_returns.enter_context(
                paging.pager.pending.refusing_aliases(parameter, self.reveal)
            )
        if guard.can_guard(parameter):
            self._until_the_engine_returns.callback(guard.release, parameter)
            guard.guard(parameter, self)

    def _update_the_rest(self) -> None:
        for optimizer in self.steps:
            rest = [
                (group, parameter)
                for group, parameter in _members(optimizer)
                if parameter.grad is not None and len(self._owners.get(id(parameter), ())) == 1
            ]
            if rest:
                with paging.pager.apart(Activity.UPDATING) if paging.pager else nullcontext():
                    self._update(optimizer, rest)

    def _update(self, optimizer: Optimizer, members: list[Member]) -> None:
        step, keys = self.steps[optimizer], [id(parameter) for _, parameter in members]
        if not step.updated.isdisjoint(keys):
            raise Error(_SECOND_BACKWARD)
        if not step.updated:  # one spoiled weight is enough to stop every step and every save
            cause = f"a backward pass under {_OPTION} has updated only some of the weights"
            self._until_all_are_updated.enter_context(recovery.spoiling([members[0][1]], cause))
        step.updated.update(keys)
        optimizer._update_now(members)
        _drop_gradients(step, members)

    def reveal(self, tensor: torch.Tensor) -> None:
        if torch_private.in_backward():
            raise Error(
                f"backward reads a weight of shape {list(tensor.shape)} that {_OPTION} has updated "
                "already, since this use adds nothing to its gradient: leave the option out"
            )
        guard.release(tensor)

    def zero(self, tensor: torch.Tensor) -> bool:
        return False


def _in_place(parameter: torch.Tensor) -> AbstractContextManager[None]:
    """Holds the gradient. It has just been whole, and copying any of it out would be in vain."""
    pager = paging.pager
    if pager is None or pager.is_resting or not pager.memory.is_movable(parameter.grad):
        return nullcontext()
    return pager.holding([parameter.grad], write=False, key=id(parameter) + 2)


def _is_sole_holder(parameter: torch.Tensor) -> bool:
    if paging.pager and paging.pager.memory.is_movable(parameter):
        return paging.pager.memory.is_sole_holder(parameter)
    return not has_other_holders(parameter)
