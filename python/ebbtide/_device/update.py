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
    flat,
    has_strides,
    is_dense,
    is_ordinary,
)
from .._pager import paging
from .._pager.update import (
    EXP_AVG,
    EXP_AVG_SQ,
    MAX_EXP_AVG_SQ,
    SCALES,
    STATE_GROUP,
    Arrays,
    StateArray,
    Task,
    Update,
    UpdateOptions,
)
from . import arithmetic, norm, vendors
from .blocks import ACTIVATION, Block, Scheduler, block_of
from .contents import Contents, absent
from .gate import gate
from .interrupts import Uninterrupted
from .memory import DeviceMemory

# With no session, this bounds what an update allocates.
_BATCH_BYTES = 256 << 20
_FIRST_STATE_ARRAY = 2

#: A block, or memory that is none.
_Holder = Block | torch.UntypedStorage


class _Update:
    """See `Update`."""

    # As a session names every tensor that is not its own.
    storage_keys: Sequence[Any] = (None,)
    storages: Sequence[torch.UntypedStorage] = ()

    def __init__(self, tasks: Sequence[Task] = ()) -> None:
        self._copies_back = [task.copy_back for task in tasks if task.copy_back]
        self._may_run = True

    def run(self) -> None:
        if not self._may_run:
            return
        self._may_run = False  # a gate may ask for this very update meanwhile
        try:
            self._go_on()
            for strided, dense in self._copies_back:
                strided.copy_(dense)
        except BaseException:
            self._may_run = True
            raise
        self._copies_back = []

    def _go_on(self) -> None:
        raise NotImplementedError


class _DirectUpdate(_Update):
    def __init__(self, tasks: Sequence[Task]) -> None:
        super().__init__(tasks)
        self._batches: list[list[tuple[UpdateOptions, Arrays]]] = []
        left_bytes = 0
        for task in tasks:
            arrays = [None if array is None else _flat(array) for array in task.holders]
            scratch_bytes = arithmetic.scratch_bytes(arrays)
            for part in _cut(arrays, _BATCH_BYTES // scratch_bytes):
                size_bytes = part[0].numel() * scratch_bytes
                if size_bytes > left_bytes:
                    self._batches.append([])
                    left_bytes = _BATCH_BYTES
                self._batches[-1].append((task.arguments, part))
                left_bytes -= size_bytes

    @torch.no_grad()
    def _go_on(self) -> None:
        while self._batches:
            with Uninterrupted():
                arithmetic.update(self._batches[0])
                del self._batches[0]


def _flat(array: torch.Tensor) -> torch.Tensor:
    return array if array.dim() == 1 and type(array) is torch.Tensor else flat(array)


def _cut(arrays: Arrays, length: int) -> list[Arrays]:
    count = arrays[0].numel()
    if count <= length:
        return [arrays]
    lengths = [length] * (len(arrays) - 1) + [SCALES.length(length)]
    columns = [
        [None] * -(-count // length) if array is None else array.split(own_length)
        for array, own_length in zip(arrays, lengths, strict=True)
    ]
    return list(zip(*columns, strict=True))


class _PagedUpdate(_Update):
    def __init__(self, scheduler: Scheduler, tasks: Sequence[Task]) -> None:
        super().__init__(tasks)
        self._scheduler = scheduler
        self._handles = scheduler.call(_native.announce_adamw, [task.arguments for task in tasks])
        self._holders: list[_Holder] = [holder for task in tasks for holder in task.holders]
        self.storage_keys = list({id(h) if type(h) is Block else None for h in self._holders})
        scheduler.updates.add(self)

    @property
    def storages(self) -> Sequence[torch.UntypedStorage]:  # type: ignore[override]
        return list(map(_storage_of, self._holders))

    def _go_on(self) -> None:
        if self._handles:
            self._scheduler.settle()
            self._scheduler.call(_native.run, self._handles)
        self._handles = ()
        self._holders.clear()
        self._scheduler.updates.discard(self)


def _storage_of(holder: _Holder) -> torch.UntypedStorage:
    return holder.contents.storage if isinstance(holder, Block) else holder


class _JointScaling(_Update):
    """Of gradients that are no blocks."""

    def __init__(self, gradients: Sequence[torch.Tensor], factor: float) -> None:
        super().__init__()
        # As a tensor: some of PyTorch's kernels for lists would round a number to bf16.
        self._factor = torch.tensor(factor, dtype=torch.float32, device="cpu")
        self._lists = list(arithmetic.sorted_for_kernels(dict(enumerate(gradients))))

    @torch.no_grad()
    def _go_on(self) -> None:
        while self._lists:
            with Uninterrupted():
                torch_private.multiply_each(list(self._lists[-1].values()), self._factor)
                self._lists.pop()


class _Scaling:
    """See `Scaling`."""

    def __init__(self, gradient: torch.Tensor, factor: float) -> None:
        self.factor, self.has_begun = factor, False
        with torch_private.no_subclass_function():
            self._layout, block = Layout.of(gradient), block_of(gradient)
        self._place: _Holder = block or gradient.untyped_storage()
        self.storage_keys: Sequence[Any] = [block and id(block)]

    @property
    def storages(self) -> Sequence[torch.UntypedStorage]:
        return [_storage_of(self._place)]

    def run(self) -> None:
        if self.has_begun:
            return
        block = self._place if isinstance(self._place, Block) else None
        loan = block and block.scheduler.acquire([block], block.key + 2, True)
        with Uninterrupted():
            storage = self.storages[0]
            if block:  # whose own storage withholds its address
                contents = block.contents
                storage = vendors.storage_at(contents.address, storage.device, contents.size_bytes)
            self._layout.on(storage).mul_(self.factor)
            self.has_begun = True
        del loan


class DeviceUpdater:
    """See `Updater`."""

    def takes(self, tensor: torch.Tensor) -> bool:
        vendor = vendors.current()
        with torch_private.no_torch_function():
            if not (is_ordinary(tensor) and vendor.has(tensor)):
                return False
            return block_of(tensor) is not None or vendor.is_in_plain_format(tensor)

    def sum_squares(self, gradients: Sequence[torch.Tensor]) -> float:
        return norm.sum_squares(gradients)

    def state_array(
        self, kind: StateArray, parameter: torch.Tensor, given: torch.Tensor | None
    ) -> torch.Tensor:
        layout = kind.layout(parameter)
        scheduler = _open_scheduler(parameter) if parameter.numel() else None
        if given is not None and _serves_as_state(given, parameter, layout, scheduler):
            return given
        if scheduler is None:
            state = parameter.new_empty_strided(layout.shape, layout.strides, dtype=layout.dtype)
            return state.zero_() if given is None else state.copy_(given)
        handle = scheduler.call(_native.device_make_state, layout.size_bytes, _is_mappable(kind))
        state, contents = absent(layout, scheduler.device)
        gate(state, Block(scheduler, handle, contents, Role.OPTIMIZER, is_sliced=True))
        if given is not None:
            _fill(state, given)
        return state

    def scaling(self, gradient: torch.Tensor, factor: float) -> "_Scaling":
        return _Scaling(gradient, factor)

    def joint_scaling(self, gradients: Sequence[torch.Tensor], factor: float) -> Update | None:
        if any(type(gradient) is not torch.Tensor or block_of(gradient) for gradient in gradients):
            return None
        # One kernel would race with itself on a gradient that is listed twice.
        are_distinct = len({gradient.data_ptr() for gradient in gradients}) == len(gradients)
        return _JointScaling(gradients, factor) if are_distinct else None

    def task(self, key: int, options: UpdateOptions, arrays: Arrays) -> Task:
        parameter, gradient, copy_back = arrays[0], arrays[1], None
        moments = block_of(arrays[_FIRST_STATE_ARRAY])
        scheduler = moments.scheduler if moments and moments.is_sliced else None
        on_host = scheduler is not None and _updates_on_host(scheduler)
        with torch_private.no_subclass_function():
            are_contiguous = parameter.is_contiguous() and gradient.is_contiguous()
        # The host would find a group of such a tensor in two segments.
        is_astride = on_host and arrays[-1] is not None and any(map(_starts_in_group, arrays[:2]))
        if is_astride or not are_contiguous:  # the arithmetic takes flat arrays, laid out alike
            dense = parameter if is_dense(parameter) else parameter.contiguous()
            dense = dense.clone() if is_astride else dense
            copy_back = None if dense is parameter else (parameter.data, dense)
            if is_astride or not has_strides(gradient, dense.stride()):
                gradient = torch.empty_like(dense, dtype=gradient.dtype).copy_(gradient)
            arrays = [dense, gradient, *arrays[2:]]
        if scheduler is None:
            return Task(parameter.device, options, arrays, copy_back)
        state = [moments, *[None if array is None else block_of(array) for array in arrays[3:]]]
        holders = [
            _holder(scheduler, arrays[0], Role.PARAMETER, key, on_host),
            _holder(scheduler, gradient, Role.GRADIENT, key, on_host),
            *filter(None, state),
        ]
        if copy_back:
            holders.append(_holder(scheduler, parameter, Role.PARAMETER, key + 1, on_host))
        with torch_private.no_subclass_function():
            ranges = [_start(arrays[0], holders[0]), _start(gradient, holders[1])]
            facts = DTYPE_CODES[parameter.dtype], DTYPE_CODES[gradient.dtype], parameter.numel()
        ranges += [block and (block.handle, 0, 0) for block in state]  # each fills its block
        arguments = key, options, *facts, arithmetic.scratch_bytes(arrays), ranges
        return Task(scheduler, arguments, holders, copy_back)

    def announce(self, tasks: Sequence[Task]) -> Update:
        venue = tasks[0].venue
        return _PagedUpdate(venue, tasks) if isinstance(venue, Scheduler) else _DirectUpdate(tasks)


DEVICE_UPDATER = DeviceUpdater()


def _is_mappable(kind: StateArray) -> bool:
    """Wide moments go straight to the fused kernel. Packed ones are copied out and back."""
    if vendors.current().copies_mapped_memory:
        return not kind.name.startswith("master")
    return kind in (EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ)


def _open_scheduler(parameter: torch.Tensor) -> Scheduler | None:
    memory = paging.pager.memory if paging.pager else None
    if isinstance(memory, DeviceMemory) and memory.scheduler.device == parameter.device:
        return memory.scheduler
    return None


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
            staged = torch.empty(part.shape, dtype=state.dtype, device="cpu").copy_(part)
        target.copy_(staged)


def _updates_on_host(scheduler: Scheduler) -> bool:
    return _native.device_updates_on_host((scheduler.handle, 0, None))


def _starts_in_group(tensor: torch.Tensor) -> bool:
    return int(tensor.storage_offset()) % STATE_GROUP != 0


def _start(array: Any, holder: _Holder) -> Any:
    if type(holder) is Block:
        return holder.handle, array.storage_offset() * array.itemsize, 0
    return None, array.data_ptr(), 0


def _holder(
    scheduler: Scheduler, tensor: torch.Tensor, role: Role, key: int, on_host: bool
) -> _Holder:
    """The device reaches what is not paged by its address. For the host that is a block, but only
    while the update lasts."""
    block = block_of(tensor)
    if block is not None and not block.scheduler.is_open and paging.pager:
        paging.pager.memory.declare(tensor, role, key)  # an earlier session has left it behind
        block = block_of(tensor)
    if block is not None and block.scheduler is scheduler and block.role != ACTIVATION:
        return block
    storage = tensor.untyped_storage()
    if block is None and not on_host:
        return storage
    return scheduler.adopt(Contents(storage, is_present=True), role, key, is_fixed=True)
