"""AdamW's arithmetic on the CPU: the C kernel."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from .._base.tensors import (
    DTYPE_CODES,
    RAM,
    byte_range,
    dense_strides,
    has_strides,
    is_dense,
    is_plain,
    storage_address,
)
from .._pager import paging
from .._pager.memory import STATE_ARRAYS, UpdateOptions

_NO_ARRAY = (0, 0, 0)


class HostUpdate:
    """`arrays[0]` is the parameter, or a dense copy of it that goes back into `strided`."""

    def __init__(
        self, handle: object, arrays: Sequence[torch.Tensor | None], strided: torch.Tensor | None
    ) -> None:
        self._work: tuple[Any, ...] | None = (
            handle,
            strided,
            None if strided is None else arrays[0],
        )
        self.storages = [a.untyped_storage() for a in (*arrays, strided) if a is not None]
        self.storage_keys = list({storage.data_ptr() for storage in self.storages})

    def run(self) -> None:
        if self._work is None:
            return
        handle, strided, flat = self._work
        _native.run(RAM, handle)
        if strided is not None:
            strided.copy_(flat)
        self._work = None
        self.storages = []


class HostScaling:
    """See `Scaling`. A gradient that the kernel cannot take is scaled through a copy."""

    def __init__(self, gradient: torch.Tensor, factor: float) -> None:
        if not is_dense(gradient) and 0 in gradient.stride():
            raise ValueError("a gradient whose elements share memory cannot be scaled in place")
        self.factor, self.has_begun = factor, False
        flat = _laid_out(gradient, gradient.dtype, dense_strides(gradient))
        self._copy_back = None if flat is gradient else (gradient.detach(), flat)
        self._code, self._count, self._range = (
            DTYPE_CODES[flat.dtype],
            flat.numel(),
            byte_range(flat),
        )
        self._handle: _native.Handle | None = None
        self.storages = [gradient.untyped_storage()]
        self.storage_keys = [storage_address(gradient)]

    def run(self) -> None:
        if not self.storages:
            return
        if not self.has_begun:  # no sooner, or the gradient would be fetched ahead
            options = UpdateOptions(0, 0, 0, 0, 0, self.factor, 1, False)
            arrays = [_NO_ARRAY, self._range, *[_NO_ARRAY] * len(STATE_ARRAYS)]
            handle = _native.announce_adamw(
                RAM, 0, options, self._code, self._code, self._count, arrays
            )
            self._handle, self.has_begun = self._handle or handle, True
        _native.run(RAM, self._handle)
        if self._copy_back:
            self._copy_back[0].copy_(self._copy_back[1])
        self.storages, self._handle = [], None


class HostUpdater:
    """See `Updater`."""

    def takes(self, tensor: torch.Tensor) -> bool:
        return is_plain(tensor)

    def sum_squares(self, gradients: Sequence[torch.Tensor]) -> float:
        squares = 0.0
        for gradient in gradients:
            dense = _laid_out(gradient, gradient.dtype, dense_strides(gradient))
            squares += _native.sum_squares(byte_range(dense), DTYPE_CODES[dense.dtype])
        return squares

    def state_array(
        self, name: str, parameter: torch.Tensor, given: torch.Tensor | None
    ) -> torch.Tensor:
        if given is None:
            return paging.blank(parameter.shape, torch.float32, strides=dense_strides(parameter))
        return _laid_out(given, torch.float32, dense_strides(parameter))

    def scaling(self, gradient: torch.Tensor, factor: float) -> HostScaling:
        return HostScaling(gradient, factor)

    def prepare(self, key: int, options: UpdateOptions, tensors: Sequence[Any]) -> HostUpdate:
        parameter, gradient, *state = tensors
        # The kernel takes flat arrays, so all must be laid out alike.
        flat = parameter if is_dense(parameter) else parameter.contiguous()
        gradient = _laid_out(gradient, gradient.dtype, flat.stride())
        if paging.pager:
            paging.pager.backward.declare(gradient, key)
        arrays = [flat, gradient, *state]
        handle = _native.announce_adamw(
            RAM,
            key,
            options,
            DTYPE_CODES[parameter.dtype],
            DTYPE_CODES[gradient.dtype],
            parameter.numel(),
            [_NO_ARRAY if array is None else byte_range(array) for array in arrays],
        )
        return HostUpdate(handle, arrays, None if flat is parameter else parameter.data)


def _laid_out(tensor: torch.Tensor, dtype: torch.dtype, strides: tuple[int, ...]) -> torch.Tensor:
    """The tensor itself if it is so already, else a copy."""
    usable = tensor.dtype is dtype and is_plain(tensor) and has_strides(tensor, strides)
    if usable and tensor.data_ptr() % dtype.itemsize == 0:
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=dtype, device="cpu").copy_(tensor)
