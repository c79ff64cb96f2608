"""What `torch.compile` changes: hooks stay outside its graphs, and the compiler needs room."""

import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, TypeVar, cast
from unittest import mock

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .. import _native
from . import torch_private
from .layers import Rule

Hook = Callable[[nn.Module], None]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# The compiler grows the heap by far more than the margin, between two hooks.
_COMPILER_BYTES = 512 << 20


def is_compiled(module: nn.Module) -> bool:
    is_function = torch_private.is_compiled_function(module.forward)
    return is_function or torch_private.compiled_call(module) is not None


def is_inside_compiled_code() -> bool:
    """At a graph break. No change may wait there: guards would have the code compiled anew."""
    callers = traceback.walk_stack(None) if torch_private.anything_compiled() else ()
    return any(frame.f_code.co_name == torch_private.COMPILED_FRAME for frame, _ in callers)


def untraced(hook: _Function) -> _Function:
    """For a hook that may be called from a compiled function."""
    return cast(_Function, torch.compiler.disable(hook))


def outside_graphs(hook: Hook) -> Callable[..., None]:
    """A module hook that is left out of graphs, and runs as it is everywhere else."""
    run = untraced(hook)

    def module_hook(module: nn.Module, *_: object) -> None:
        if not (
            torch.compiler.is_compiling() or type(torch_private.compiled_call(module)) is _Hooked
        ):
            run(module)

    # Or the hook of a compiled module would be compiled as a function of its own, to nothing.
    torch_private.never_compile(module_hook)
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hook")
    return module_hook


def on_add(hook: Callable[[nn.Module, str, Any], None]) -> Callable[[nn.Module, str, Any], None]:
    """A registration hook that is left out of graphs. Even slicing a `ModuleList` calls it."""
    run = untraced(hook)

    def registration_hook(module: nn.Module, name: str, added: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            run(module, name, added)

    torch_private.never_compile(registration_hook)
    return registration_hook


def same_hook_ids() -> AbstractContextManager[object]:
    """Compiled code checks the ids of the process-wide hooks, so every session uses the same."""
    return mock.patch.object(RemovableHandle, "next_id", -100)


@contextmanager
def before_compiled_code(run: Callable[[str], None], compile: Callable[[], None]) -> Iterator[None]:
    """Call `run` with its back end before a compiled function checks its inputs, and `compile`
    before one is compiled."""
    entry, callbacks = torch_private.compiled_entry(), torch_private.compiler_callbacks()
    choose = getattr(*entry)

    def run_and_choose(callback: Any) -> Any:
        chosen = choose(callback)
        if callback is not None:
            run(torch_private.backend_name(chosen or callback))
        return chosen

    def on_start(*_: object) -> None:
        compile()
        _native.vacate(_COMPILER_BYTES)

    torch_private.never_compile(run_and_choose)
    callbacks.register_start_callback(on_start)
    try:
        with mock.patch.object(*entry, run_and_choose):
            yield
    finally:
        with suppress(ValueError):  # torch.compiler.reset() has removed it
            callbacks.remove_start_callback(on_start)


def let_export_pass_hooks(undo: ExitStack) -> None:
    """Where there is any process-wide module hook, a strict export refuses its own wrapper."""
    if mark := torch_private.export_wrapper_mark():
        undo.enter_context(mock.patch.object(*mark, create=True))


class _Hooked:
    """Stands in for a module's compiled call. Copies and pickles of the module leave it out."""

    def __init__(self, module: nn.Module, enter: Hook, leave: Hook) -> None:
        self.call: Any = torch_private.compiled_call(module)
        self._module, self._enter, self._leave = module, enter, leave

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.call(*args, **kwargs)
        try:
            self._enter(self._module)
            return self.call(*args, **kwargs)
        finally:
            self._leave(self._module)


class Graphs:
    """A session's compiled modules."""

    def __init__(self, enter: Hook, leave: Hook) -> None:
        self._hooks = untraced(enter), untraced(leave)
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._any_spans_layers = False

    def hook(self, modules: Iterable[nn.Module]) -> None:
        """Where one of PyTorch's own modules is compiled in place, its graph swallows its hooks."""
        for module in modules:
            call = torch_private.compiled_call(module)
            if call is not None and type(call) is not _Hooked:
                setattr(module, torch_private.COMPILED_CALL, _Hooked(module, *self._hooks))
                self._hooked.add(module)

    def remove(self) -> None:
        for module in self._hooked:
            if type(hooked := torch_private.compiled_call(module)) is _Hooked:
                setattr(module, torch_private.COMPILED_CALL, hooked.call)

    def notice(self, module: nn.Module, rules: Mapping[nn.Module, Rule]) -> None:
        """This compiled module is about to run with all its weights held."""
        if not self._any_spans_layers:
            layers = (part for part in module.modules() if part in rules and rules[part].is_layer)
            self._any_spans_layers = len(list(layers)) > 1

    def advice(self) -> str:
        """For a budget that cannot be met."""
        if not self._any_spans_layers:
            return ""
        return (
            "The model is compiled as a whole, and its graph needs all its weights and saved "
            "tensors at once with this back end, or under these saved-tensor hooks: compile it "
            "layer by layer instead, with layer.compile()."
        )
