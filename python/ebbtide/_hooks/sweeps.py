"""Pages gradients for those parts of PyTorch that sweep over all of them, outside any module."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.compiled import untraced
from .._base.tensors import Activity

if TYPE_CHECKING:
    from .tracker import Tracker

_aten = torch.ops.aten

# Those of GradScaler and of torch.nn.utils.clip_grad_norm_. Each treats every tensor of its first
# argument by itself.
_LIST_OPERATORS = (
    _aten._amp_foreach_non_finite_check_and_unscale_.default,
    _aten._foreach_norm.Scalar,
    _aten._foreach_mul_.Tensor,
)


def page_list_operators(tracker: "Tracker") -> Callable[[], None]:
    """Have those operators take one tensor at a time, until the result is called."""
    library = torch.library.Library("aten", "IMPL")
    for operator in _LIST_OPERATORS:
        kernel = untraced(functools.partial(_one_by_one, tracker, operator))
        # The last stop before the real kernel, and one that these operators leave vacant.
        library.impl(operator, kernel, "BackendSelect", with_keyset=True)
    return library._destroy


def _one_by_one(
    tracker: "Tracker", operator: Any, keys: Any, tensors: list[Any], *args: Any, **kwargs: Any
) -> Any:
    keys = keys.remove(torch._C.DispatchKey.BackendSelect)
    if not any(map(tracker.memory.is_movable, tensors)):
        return operator.redispatch(keys, tensors, *args, **kwargs)
    writes = operator._schema.is_mutable
    results: list[torch.Tensor] = []
    with tracker.apart(Activity.UPDATING):
        for tensor in tensors:
            with tracker.holding([tensor], write=writes, key=id(operator)):
                results += operator.redispatch(keys, [tensor], *args, **kwargs) or ()
    return None if writes else results


class PagedOperators(TorchDispatchMode):
    """Holds the first argument of each operator that writes to it."""

    def __init__(self, tracker: "Tracker") -> None:
        TorchDispatchMode.__init__(self)
        self._tracker = tracker

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not (func._schema.is_mutable and self._tracker.memory.is_movable(args[0])):
            return func(*args, **(kwargs or {}))
        with self._tracker.holding(args[:1], write=True, key=id(func)):
            return func(*args, **(kwargs or {}))


@contextmanager
def paged_operators(tracker: "Tracker") -> Iterator[None]:
    with tracker.apart(Activity.UPDATING), PagedOperators(tracker):
        yield
