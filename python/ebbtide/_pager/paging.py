"""What Ebbtide's own layers and tools need of the open session. With none, all of it is free."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch

from .._base.tensors import Layout, Role, contiguous_strides
from .._cpu import memory

if TYPE_CHECKING:
    from .._hooks.tracker import Tracker

_SLICE_COUNT = 1 << 20

#: The open session's hooks.
tracker: "Tracker | None" = None


def is_open() -> bool:
    return tracker is not None


def resident(*tensors: torch.Tensor, write: bool = False) -> AbstractContextManager[None]:
    """Hold in memory the bytes that these tensors span, which may be slices of larger ones."""
    return tracker.holding(tensors, write=write) if tracker else nullcontext()


def blank(
    shape: Iterable[int],
    dtype: torch.dtype,
    *,
    strides: tuple[int, ...] | None = None,
    as_state: bool = True,
) -> torch.Tensor:
    """Zeros that take no memory until they are held. `strides` must be dense."""
    shape = tuple(shape)
    layout = Layout(dtype, shape, strides or contiguous_strides(shape))
    paged = memory.blank(layout, as_state=as_state) if is_open() else None
    if paged is None:
        return torch.empty_strided(shape, layout.strides, dtype=dtype, device="cpu").zero_()
    return paged


def slices(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """Views that cover a tensor, each small enough to hold if the tensor is contiguous."""
    return tensor.view(-1).split(_SLICE_COUNT) if tensor.is_contiguous() else [tensor]


def zero(tensor: torch.Tensor) -> None:
    """`tensor.zero_()`, a slice at a time, so that it need not fit."""
    for part in slices(tensor):
        with resident(part, write=True):
            part.zero_()


def adopt(tensors: Iterable[object], role: Role) -> None:
    """Let these tensors be paged, wherever they are now."""
    if tracker:
        tracker.memory.adopt(tensors, role)
