"""Converts state between fp32 and its packed forms: on the host, and a slice at a time, so that the
arrays may be anywhere and need not fit."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch

from .. import _native
from .._base.tensors import flat, has_strides
from .._pager import paging, update
from .._pager.update import StateArray

#: As a source. Master weights are unpacked from it.
PARAMETER = StateArray("parameter", torch.bfloat16)

_SLICE_COUNT = 1 << 18
_ARGUMENTS = (
    *(PARAMETER, update.EXP_AVG, update.EXP_AVG_SQ, update.MASTER),
    *(update.MASTER_LOW, update.MASTER_TIES),
    *(update.EXP_AVG_CODES, update.EXP_AVG_SQ_CODES, update.SCALES),
)

_Arrays = Mapping[StateArray, torch.Tensor]


@torch.no_grad()
def convert(sources: _Arrays, targets: _Arrays, *, packs: bool) -> None:
    """The first target has the parameter's shape, and gives the order of the elements."""
    first = next(iter(targets.values()))
    count = first.numel()
    reading = {kind: flat(_in_order_of(first, kind, array)) for kind, array in sources.items()}
    writing = {kind: flat(array) for kind, array in targets.items()}
    staging = {
        kind: torch.empty(kind.length(min(count, _SLICE_COUNT)), dtype=kind.dtype, device="cpu")
        for kind in reading | writing
    }
    addresses = [staging[kind].data_ptr() if kind in staging else 0 for kind in _ARGUMENTS]
    for start in range(0, count, _SLICE_COUNT):
        end = min(start + _SLICE_COUNT, count)
        for kind, array in reading.items():
            part = array[kind.length(start) : kind.length(end)]
            with _held(part, write=False):
                staging[kind][: len(part)].copy_(part)
        _native.convert_state(packs, end - start, addresses)
        for kind, array in writing.items():
            part = array[kind.length(start) : kind.length(end)]
            with _held(part, write=True):
                part.copy_(staging[kind][: len(part)])


def _in_order_of(model: torch.Tensor, kind: StateArray, array: torch.Tensor) -> torch.Tensor:
    if kind.per_group or has_strides(array, model.stride()):
        return array
    copy = torch.empty_strided(array.shape, model.stride(), dtype=kind.dtype, device="cpu")
    return copy.copy_(array)


def _held(part: torch.Tensor, *, write: bool) -> AbstractContextManager[None]:
    """`copy_` reaches a device's tensor wherever it is, and holding would fetch all of it."""
    return paging.resident(part, write=write) if part.is_cpu else nullcontext()
