"""What Ebbtide's own layers and tools need of the open session. With none, all of it is free."""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from .. import _native
from .._base.tensors import Layout, Role, contiguous_strides
from .memory import Wandering
from .pager import Pager

_SLICE_COUNT = 1 << 20

#: By the id of their present storage. They outlive their session.
wandering: weakref.WeakValueDictionary[int, Wandering] = weakref.WeakValueDictionary()
#: The open session's.
pager: Pager | None = None


def resident(*tensors: torch.Tensor, write: bool = False) -> AbstractContextManager[None]:
    """Hold in memory the bytes that these tensors span, which may be slices of larger ones."""
    return pager.holding(tensors, write=write) if pager else nullcontext()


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
    paged = pager.memory.blank(layout, as_state=as_state) if pager else None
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
    if pager:
        pager.memory.adopt(tensors, role)


def make_room(size_bytes: int) -> None:
    if pager:
        pager.memory.make_room(size_bytes)


def note_recomputed(size_bytes: int) -> None:
    if pager:
        pager.memory.call(_native.note_recomputed, size_bytes)
