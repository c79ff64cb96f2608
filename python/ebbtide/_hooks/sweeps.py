"""Pages gradients for those parts of PyTorch that sweep over all of them, outside any module."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from .._base import torch_private
from .._base.compiled import untraced
from .._base.tensors import Activity
from .._pager.pager import Pager


def intercept(operators: Sequence[Any], kernel: Callable[..., Any], undo: ExitStack) -> None:
    """Until `undo`, each calls `kernel` with itself, its real kernel, and its arguments."""

    def enter(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(operator.redispatch, keys.remove(torch_private.BACKEND_SELECT))
        return kernel(operator, run, *args, **kwargs)

    library = torch.library.Library(operators[0].namespace, "IMPL")
    undo.callback(torch_private.destroy_library, library)
    for operator in operators:
        entry = untraced(functools.partial(enter, operator))
        # The last stop before the real kernel, and one that these operators leave vacant.
        library.impl(operator, entry, "BackendSelect", with_keyset=True)


def page_list_operators(pager: Pager, undo: ExitStack) -> None:
    """Have those of GradScaler and of clipping take one tensor at a time."""
    intercept(torch_private.sweeping_operators(), functools.partial(_one_by_one, pager), undo)


def _one_by_one(
    pager: Pager, operator: Any, run: Any, tensors: list[Any], *args: Any, **kwargs: Any
) -> Any:
    if pager.is_resting or not any(map(pager.memory.is_movable, tensors)):
        return run(tensors, *args, **kwargs)
    writes = torch_private.schema(operator).is_mutable
    results: list[torch.Tensor] = []
    with pager.apart(Activity.UPDATING):
        for tensor in tensors:
            with pager.holding([tensor], write=writes, key=id(operator)):
                results += run([tensor], *args, **kwargs) or ()
    return None if writes else results


class PagedOperators(torch_private.DispatchMode):
    """Holds the first argument of each operator that writes to it."""

    def __init__(self, pager: Pager) -> None:
        torch_private.DispatchMode.__init__(self)
        self._pager = pager

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not (torch_private.schema(func).is_mutable and self._pager.memory.is_movable(args[0])):
            return func(*args, **(kwargs or {}))
        with self._pager.holding(args[:1], write=True, key=id(func)):
            return func(*args, **(kwargs or {}))
