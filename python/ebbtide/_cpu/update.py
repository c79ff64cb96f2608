"""AdamW's arithmetic on the CPU: the C kernel."""

from collections.abc import Sequence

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
from .._pager.update import Arrays, StateArray, Task, UpdateOptions

#: EBB_ARRAY_COUNT, less the parameter and the gradient
_NO_STATE = [None] * 6


class HostUpdate:
    """See `Update`."""

    storages: Sequence[torch.UntypedStorage] = ()
    storage_keys: Sequence[int] = ()

    def __init__(self, tasks: Sequence[Task]) -> None:
        handles = _native.announce_adamw(RAM, [task.arguments for task in tasks])
        self._work: tuple[tuple[_native.Handle, ...], Sequence[Task]] = handles, tasks
        if paging.pager:
            held = dict(pair for task in tasks for pair in task.holders)
            self.storage_keys, self.storages = list(held), list(held.values())

    def run(self) -> None:
        handles, tasks = self._work
        if not handles:
            return
        _native.run(RAM, handles)
        for strided, dense in filter(None, [task.copy_back for task in tasks]):
            strided.copy_(dense)
        self._work = (), ()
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
        self._handles: tuple[_native.Handle, ...] = ()
        self.storages = [gradient.untyped_storage()]
        self.storage_keys = [storage_address(gradient)]

    def run(self) -> None:
        if not self.storages:
            return
        if not self.has_begun:  # no sooner, or the gradient would be fetched ahead
            options = UpdateOptions(0, 0, 0, 0, 0, self.factor, 1, False)
            arrays = [None, self._range, *_NO_STATE]
            task = (0, options, self._code, self._code, self._count, 0, arrays)
            handles = _native.announce_adamw(RAM, [task])
            self._handles, self.has_begun = self._handles or handles, True
        _native.run(RAM, self._handles)
        if self._copy_back:
            self._copy_back[0].copy_(self._copy_back[1])
        self.storages, self._handles = [], ()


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
        self, kind: StateArray, parameter: torch.Tensor, given: torch.Tensor | None
    ) -> torch.Tensor:
        layout = kind.layout(parameter)
        if given is None:
            return paging.blank(layout.shape, layout.dtype, strides=layout.strides)
        return _laid_out(given, layout.dtype, layout.strides)

    def scaling(self, gradient: torch.Tensor, factor: float) -> HostScaling:
        return HostScaling(gradient, factor)

    def joint_scaling(self, gradients: Sequence[torch.Tensor], factor: float) -> None:
        return None

    def task(self, key: int, options: UpdateOptions, arrays: Arrays) -> Task:
        parameter, gradient, copy_back = arrays[0], arrays[1], None
        # The kernel takes flat arrays, so all must be laid out alike.
        if not (parameter.is_contiguous() and gradient.is_contiguous()) or gradient.data_ptr() % 4:
            dense = parameter if is_dense(parameter) else parameter.contiguous()
            copy_back = None if dense is parameter else (parameter.data, dense)
            gradient = _laid_out(gradient, gradient.dtype, dense.stride())
            arrays = [dense, gradient, *arrays[2:]]
        holders = arrays
        if paging.pager:  # where the tensors may get other memory before the update has run
            paging.pager.backward.declare(gradient, key)
            storages = [a.untyped_storage() for a in (*arrays, *(copy_back or ())) if a is not None]
            holders = [(storage.data_ptr(), storage) for storage in storages]
        # A task needs no sizes, and most tensors begin their storages.
        ranges = [
            None if a is None else byte_range(a) if a.storage_offset() else (a.data_ptr(), 0, 0)
            for a in arrays
        ]
        types = DTYPE_CODES[parameter.dtype], DTYPE_CODES[gradient.dtype]
        return Task(self, (key, options, *types, parameter.numel(), 0, ranges), holders, copy_back)

    def announce(self, tasks: Sequence[Task]) -> HostUpdate:
        return HostUpdate(tasks)


def _laid_out(tensor: torch.Tensor, dtype: torch.dtype, strides: tuple[int, ...]) -> torch.Tensor:
    """The tensor itself if it is so already, else a copy."""
    usable = tensor.dtype is dtype and is_plain(tensor) and has_strides(tensor, strides)
    if usable and tensor.data_ptr() % dtype.itemsize == 0:
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=dtype, device="cpu").copy_(tensor)
