"""AdamW on a device: at once with no session, and through the scheduler under one."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from .._base import torch_private
from .._base.tensors import (
    DTYPE_CODES,
    Layout,
    Role,
    dense_strides,
    flat,
    has_strides,
    is_dense,
    is_ordinary,
)
from .._base.torch_private import storage_at
from .._pager import paging
from .._pager.memory import Update, UpdateOptions
from . import arithmetic
from .blocks import ACTIVATION, Block, Scheduler, block_of
from .contents import Contents, absent
from .gate import gate
from .interrupts import Uninterrupted
from .memory import DeviceMemory

# With no session, this bounds what an update allocates.
_SLICE_COUNT = 1 << 24
_FIRST_STATE_ARRAY = 2


class _Update:
    """See `Update`. It works on a dense copy of a parameter that is not dense."""

    storage_keys: Sequence[Any]
    storages: Sequence[torch.UntypedStorage] = ()

    def __init__(self, parameter: torch.Tensor, dense: torch.Tensor) -> None:
        self._copy_back = None if dense is parameter else (parameter.data, dense)
        self._may_run = True

    def run(self) -> None:
        if not self._may_run:
            return
        self._may_run = False  # a gate may ask for this very update meanwhile
        try:
            self._go_on()
            if self._copy_back:
                self._copy_back[0].copy_(self._copy_back[1])
        except BaseException:
            self._may_run = True
            raise
        self._copy_back = None

    def _go_on(self) -> None:
        raise NotImplementedError


class _DirectUpdate(_Update):
    # As a session names every tensor that is not its own.
    storage_keys: Sequence[Any] = (None,)

    def __init__(
        self, parameter: torch.Tensor, options: UpdateOptions, arrays: Sequence[Any]
    ) -> None:
        super().__init__(parameter, arrays[0])
        self._options = options
        self._arrays = [None if array is None else flat(array) for array in arrays]
        self._count, self._done = parameter.numel(), 0

    def _go_on(self) -> None:
        while self._done < self._count:
            part = slice(self._done, self._done + _SLICE_COUNT)
            with Uninterrupted():
                arithmetic.update(
                    self._options, [a if a is None else a[part] for a in self._arrays]
                )
                self._done += _SLICE_COUNT
        self._arrays.clear()


class _PagedUpdate(_Update):
    def __init__(
        self,
        scheduler: Scheduler,
        key: int,
        parameter: torch.Tensor,
        options: UpdateOptions,
        arrays: Sequence[Any],
    ) -> None:
        dense, gradient, *state = arrays
        super().__init__(parameter, dense)
        blocks = [
            _block_for_update(scheduler, dense, Role.PARAMETER, key),
            _block_for_update(scheduler, gradient, Role.GRADIENT, key),
            *(None if array is None else block_of(array) for array in state),
        ]
        self._scheduler = scheduler
        self._handle: _native.Handle | None = scheduler.call(
            _native.announce_adamw,
            key,
            options,
            DTYPE_CODES[dense.dtype],
            DTYPE_CODES[gradient.dtype],
            dense.numel(),
            [
                block.range(int(array.storage_offset()) * array.itemsize) if block else (None, 0, 0)
                for block, array in zip(blocks, arrays, strict=True)
            ],
        )
        if dense is not parameter:
            blocks.append(_block_for_update(scheduler, parameter, Role.PARAMETER, key + 1))
        self._blocks = [block for block in blocks if block]
        self.storage_keys = list(set(map(id, self._blocks)))
        scheduler.updates.add(self)

    @property
    def storages(self) -> Sequence[torch.UntypedStorage]:  # type: ignore[override]
        return [block.contents.storage for block in self._blocks]

    def _go_on(self) -> None:
        if self._handle is not None:
            self._scheduler.settle()
            self._scheduler.call(_native.run, self._handle)
        self._handle = None
        self._blocks.clear()
        self._scheduler.updates.discard(self)


class _Scaling:
    """See `Scaling`."""

    def __init__(self, gradient: torch.Tensor, factor: float) -> None:
        self.factor, self.has_begun = factor, False
        self._layout, block = Layout.of(gradient), block_of(gradient)
        self._place: Block | torch.UntypedStorage = block or gradient.untyped_storage()
        self.storage_keys: Sequence[Any] = [block and id(block)]

    @property
    def storages(self) -> Sequence[torch.UntypedStorage]:
        return [self._place.contents.storage if isinstance(self._place, Block) else self._place]

    def run(self) -> None:
        if self.has_begun:
            return
        block = self._place if isinstance(self._place, Block) else None
        loan = block and block.scheduler.acquire([block], block.key + 2, True)
        with Uninterrupted():
            storage = self.storages[0]
            if block:  # whose own storage withholds its address
                contents = block.contents
                storage = storage_at(contents.address, storage.device, contents.size_bytes)
            self._layout.on(storage).mul_(self.factor)
            self.has_begun = True
        del loan


class DeviceUpdater:
    """See `Updater`."""

    def takes(self, tensor: torch.Tensor) -> bool:
        with torch_private.no_torch_function():
            return is_ordinary(tensor) and tensor.is_cuda

    def sum_squares(self, gradients: Sequence[torch.Tensor]) -> float:
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for norm in map(_norm, gradients):
            by_device.setdefault(norm.device, []).append(norm)
        norms = (torch.stack(found).tolist() for found in by_device.values())
        return sum((norm * norm for found in norms for norm in found), 0.0)

    def state_array(
        self, name: str, parameter: torch.Tensor, given: torch.Tensor | None
    ) -> torch.Tensor:
        layout = Layout(torch.float32, parameter.shape, dense_strides(parameter))
        scheduler = _open_scheduler(parameter) if parameter.numel() else None
        if given is not None and _serves_as_state(given, parameter, layout, scheduler):
            return given
        if scheduler is None:
            state = parameter.new_empty_strided(layout.shape, layout.strides, dtype=layout.dtype)
            return state.zero_() if given is None else state.copy_(given)
        is_mappable = name != "master"
        handle = scheduler.call(_native.device_make_state, layout.size_bytes, is_mappable)
        state, contents = absent(layout, scheduler.device)
        gate(state, Block(scheduler, handle, contents, Role.OPTIMIZER, is_sliced=True))
        if given is not None:
            _fill(state, given)
        return state

    def scaling(self, gradient: torch.Tensor, factor: float) -> "_Scaling":
        return _Scaling(gradient, factor)

    def prepare(self, key: int, options: UpdateOptions, tensors: Sequence[Any]) -> Update:
        parameter, gradient, *state = tensors
        # The arithmetic takes flat arrays, so all must be laid out alike.
        dense = parameter if is_dense(parameter) else parameter.contiguous()
        if not has_strides(gradient, dense.stride()):
            gradient = torch.empty_like(dense, dtype=gradient.dtype).copy_(gradient)
        arrays: list[Any] = [dense, gradient, *state]
        moments = block_of(arrays[_FIRST_STATE_ARRAY])
        if moments is not None and moments.is_sliced:
            return _PagedUpdate(moments.scheduler, key, parameter, options, arrays)
        return _DirectUpdate(parameter, options, arrays)


DEVICE_UPDATER = DeviceUpdater()


def _open_scheduler(parameter: torch.Tensor) -> Scheduler | None:
    memory = paging.pager.memory if paging.pager else None
    if isinstance(memory, DeviceMemory) and memory.scheduler.device == parameter.device:
        return memory.scheduler
    return None


def _norm(gradient: torch.Tensor) -> torch.Tensor:
    block = block_of(gradient)
    if block and block.role == Role.GRADIENT and not block.is_fixed:
        contents = block.contents
        if (gradient.dtype, gradient.nbytes) == (contents.dtype, contents.size_bytes):
            block.scheduler.settle()
            block.scheduler.call(_native.device_sum_squares, block.handle)
            assert contents.norm is not None
            return contents.norm
    return arithmetic.norm(flat(gradient if is_dense(gradient) else gradient.contiguous()))


def _serves_as_state(
    given: torch.Tensor, parameter: torch.Tensor, layout: Layout, scheduler: Scheduler | None
) -> bool:
    if not (DEVICE_UPDATER.takes(given) and given.device == parameter.device):
        return False
    if given.dtype is not layout.dtype or not has_strides(given, layout.strides):
        return False
    block = block_of(given)
    if block is None or not block.is_sliced:
        return scheduler is None
    return scheduler in (None, block.scheduler) and given.nbytes == block.contents.size_bytes


def _fill(state: torch.Tensor, given: torch.Tensor) -> None:
    """Through the host, a slice at a time."""
    if not has_strides(given, state.stride()):
        given = torch.empty_strided(given.shape, state.stride(), device="cpu").copy_(given)
    for target, part in zip(paging.slices(flat(state)), paging.slices(flat(given)), strict=True):
        with paging.resident(part):
            staged = torch.empty(part.shape, dtype=torch.float32, device="cpu").copy_(part)
        target.copy_(staged)


def _block_for_update(scheduler: Scheduler, tensor: torch.Tensor, role: Role, key: int) -> Block:
    """What is not paged is a block only while the update lasts."""
    block = block_of(tensor)
    if block is not None and not block.scheduler.is_open and paging.pager:
        paging.pager.memory.declare(tensor, role, key)  # an earlier session has left it behind
        block = block_of(tensor)
    if block is not None and block.scheduler is scheduler and block.role != ACTIVATION:
        return block
    storage = tensor.untyped_storage()
    return scheduler.adopt(Contents(storage, is_present=True), role, key, is_fixed=True)
