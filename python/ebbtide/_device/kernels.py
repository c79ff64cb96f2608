"""The callbacks that compute. The scheduler gives addresses, and PyTorch's kernels take tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .._base.tensors import DTYPE_CODES, Layout
from .._pager.update import Arrays, StateArray, state_arrays
from . import arithmetic
from .vendors import storage_at

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}

#: Options, the parameter's and the gradient's type, a count, and the address of each array or 0.
_Slice = tuple[tuple[Any, ...], int, int, int, tuple[int, ...]]


@functools.lru_cache(maxsize=8192)
def _view(device: torch.device, address: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    """On a storage of its own, which no gate knows: a callback must not enter the scheduler. That
    owns nothing, so the view is right whenever its address comes up again."""
    return Layout(dtype, (count,), (1,)).on(storage_at(address, device, count * dtype.itemsize))


@functools.lru_cache(maxsize=2048)
def _arrays(
    device: torch.device, dtype: int, gradient_dtype: int, count: int, addresses: tuple[int, ...]
) -> Arrays:
    kinds: list[Any] = [
        StateArray("parameter", _DTYPES[dtype]),
        StateArray("gradient", _DTYPES[gradient_dtype]),
        *state_arrays(_DTYPES[dtype], on_cpu=False, amsgrad=True, bits=8 if addresses[-1] else 32),
    ]
    return [
        _view(device, address, kind.length(count), kind.dtype) if address else None
        for address, kind in zip(addresses, kinds, strict=True)
    ]


def elements_of(gradient: Any) -> torch.Tensor:
    """For the `Contents` of a gradient, while it is held."""
    count = gradient.size_bytes // gradient.dtype.itemsize
    return _view(gradient.storage.device, gradient.address, count, gradient.dtype)


class Kernels:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def update(self, batch: Sequence[_Slice]) -> None:
        with torch.inference_mode():  # in which alone a view that was made in it can be changed
            arithmetic.update([(each[0], _arrays(self._device, *each[1:])) for each in batch])

    def sum_squares(self, owner: Any) -> None:
        if owner.dtype in DTYPE_CODES:
            (owner.norm,) = arithmetic.norms([elements_of(owner)])
