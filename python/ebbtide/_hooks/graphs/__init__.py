"""Gives the scheduler its points inside compiled graphs, which have no hooks."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._base import torch_private, veils
from ..._base.patches import replaced
from ..._base.tensors import inner_tensors
from ..._pager.pager import Pager
from ..passes import Call, Passes
from ..saved import STEPPED_NODE, saved_behind
from ..saver import Saver
from . import program
from .run import HoldWeights, Run

_BoxedCall = Callable[[list[Any]], Any]


class _Code(NamedTuple):
    """The generated function: its name, the text that has it, and the variables that it finds."""

    name: str
    source: str
    variables: Mapping[str, Any]


class _Graph:
    """Stands in for a graph's function. It does so for good, as graphs outlive sessions."""

    def __init__(self, call: _BoxedCall, code: _Code | None, written: Collection[int]) -> None:
        self.call, self.code, self.written = call, code, written
        setattr(self, torch_private.BOXED_CALL, True)

    @functools.cached_property
    def program(self) -> program.Program | None:
        if self.code is None:
            return None
        name, source, variables = self.code
        return program.cut(source, name, variables.get("__file__", "<compiled graph>"))

    def __call__(self, inputs: list[Any]) -> Any:
        return Stepper.open.run(self, inputs) if Stepper.open else self.call(inputs)


class Stepper:
    """Runs the graphs of Inductor and `aot_eager` in steps, inside the modules that it takes on."""

    open: "Stepper | None" = None

    def __init__(
        self, pager: Pager, passes: Passes, saver: Saver, hold_weights: HoldWeights, undo: ExitStack
    ) -> None:
        self._pager, self._passes, self._saver = pager, passes, saver
        self._hold_weights, self._undo = hold_weights, undo
        self._backends: set[str] = set()
        Stepper.open = self
        undo.callback(setattr, Stepper, "open", None)

    def take_on(self, call: Call, backend: str, *, overlaps: bool) -> bool:
        """A compiled module is about to check its inputs. False if it must be held as a whole."""
        memory = self._pager.memory
        may_save = self._saver.has_the_say() or not torch.is_grad_enabled() or memory.is_resting
        if backend not in _PATCHES or not (may_save and veils.can_veil()):
            return False
        if backend not in self._backends:  # only now, since it imports that compiler
            self._backends.add(backend)
            place, replacement = _PATCHES[backend]
            self._undo.enter_context(replaced(*place(), replacement))
        module = call.module
        with torch_private.no_torch_function():
            weights = inner_tensors(module.parameters())
            call.graph_weights = set(map(id, (*weights, *inner_tensors(module.buffers()))))
            # A veil also keeps `aot_eager` from using a graph that it made with no session.
            if overlaps or not memory.serves_strays or backend != "inductor":
                call.undo.enter_context(veils.veiled(filter(memory.is_movable, weights)))
            else:
                self._pager.pending.finish_for(weights)
        return True

    def run(self, graph: _Graph, inputs: list[Any]) -> Any:
        with veils.lifted(inputs):
            if any(map(saved_behind, inputs)):
                return self._run_backward(graph, inputs)
            calls = self._passes.current.calls if self._passes.current else ()
            known = [call.graph_weights for call in calls if call.graph_weights is not None]
            if known and not self._pager.is_resting:
                return self._run_forward(graph, inputs, set().union(*known))
            return graph.call(inputs)

    def _run_forward(self, graph: _Graph, inputs: list[Any], known: set[int]) -> Any:
        weights = [x for x in inputs if id(x) in known or isinstance(x, nn.Parameter)]
        run = self._begin(weights, {id(inputs[index]) for index in graph.written})
        node = torch_private.compiled_node(sys._getframe()) if graph.program else None
        saved: Sequence[int] = ()
        if graph.program and node and self._saver.has_the_say():
            saved = torch_private.saved_results(node, graph.program.result_count)
            setattr(
                node, STEPPED_NODE, [x if isinstance(x, nn.Parameter) else None for x in inputs]
            )

        def finish(index: int, results: list[Any]) -> None:
            if index in saved:
                run.save(index, results)

        return _execute(run, graph, inputs, finish)

    def _run_backward(self, graph: _Graph, inputs: list[Any]) -> Any:
        """It has one result for each input of its forward."""
        run, weights = self._begin((), ()), getattr(torch_private.current_node(), STEPPED_NODE)

        def finish(index: int, results: list[Any]) -> None:
            if len(results) == len(weights) and weights[index] is not None:
                run.page_gradient(index, results, weights[index])

        return _execute(run, graph, inputs, finish)

    def _begin(self, weights: Sequence[torch.Tensor], written: Collection[int]) -> Run:
        return Run(self._pager, self._saver, self._hold_weights, weights, written)


def _execute(
    run: Run, graph: _Graph, inputs: list[Any], finish: Callable[[int, list[Any]], None]
) -> Any:
    if graph.code and graph.program:
        return run.in_steps(graph.program, dict(graph.code.variables), inputs, finish)
    return run.all_at_once(graph.call, inputs)


def _call_inductors(stock: Any, compiled: Any, inputs: list[Any]) -> Any:
    if not isinstance(compiled.current_callable, _Graph):
        compiled.current_callable = _of_inductor(compiled, compiled.current_callable)
    return stock(compiled, inputs)


def _of_inductor(compiled: Any, call: Any) -> _Graph:
    code = None
    if getattr(call, "__name__", None) == "call":  # and not a wrapper, such as a CUDA graph's
        variables = call.__globals__ | {"self": getattr(call, "__self__", None)}
        code = _Code("call", compiled.source_code, variables)
    elif aligned := torch_private.aligned_call(call):
        inner, align = aligned
        return _Aligned(align(_of_inductor(compiled, inner)), None, ())
    return _Graph(call, code, compiled.mutated_input_idxs)


class _Aligned(_Graph):
    """PyTorch's wrapper that copies misaligned inputs, around a `_Graph`."""

    def __call__(self, inputs: list[Any]) -> Any:
        return self.call(inputs)


def _compile_to_nothing(stock: Any, module: torch.fx.GraphModule, examples: object) -> Any:
    call = stock(module, examples)
    if not isinstance(call, FunctionType):  # it is to be pickled
        return call
    nodes = module.graph.find_nodes(op="placeholder")
    written = [index for index, node in enumerate(nodes) if any(map(_writes, node.users))]
    source = module.code
    variables = inspect.unwrap(type(module).forward).__globals__ | {"self": module}
    return _Graph(call, _Code("forward", source, variables), written)


def _writes(node: torch.fx.Node) -> bool:
    return torch_private.is_mutating(node.target)


_PATCHES = {
    "inductor": (torch_private.inductor_call, _call_inductors),
    "aot_eager": (torch_private.aot_eager_compiler, _compile_to_nothing),
}
