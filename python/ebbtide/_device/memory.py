"""The memory of a model that computes on a device, over pinned RAM and disk."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, TypeGuard, TypeVar

import torch
from torch import nn

from .. import _native
from .._base import torch_private
from .._base.errors import Error
from .._base.patches import replaced
from .._base.ranks import is_dtensor
from .._base.sizes import format_size, parse_size
from .._base.tensors import (
    Activity,
    Layout,
    Role,
    Vigil,
    inner_tensors,
    is_dense,
    is_ordinary,
    is_plain,
)
from .._base.torch_private import export_tracer
from .._cpu.memory import CpuMemory
from .._pager import paging
from .._pager.memory import Stored
from .._pager.policy import OPTIMIZER_MODES, Policy, Size, placement_by_hand
from .._trace.report import OF_THE_STEPS, DeviceReport, Report, from_counts
from . import arrival, caching, pretrained, sliced, vendors
from .blocks import ACTIVATION, Block, Loan, Scheduler, block_of
from .contents import Contents, absent
from .gate import Hold, can_gate, gate, is_gated
from .rest import Rest

#: EBB_DEVICE_SMALLEST_BYTES: a smaller transfer is mostly latency.
SMALLEST_BYTES = 512 << 10
#: With 0 the scheduler chooses these from the budgets.
SEGMENT_BYTES = 0
PINNED_BYTES = 0

_state_keys = itertools.count(1)
_Result = TypeVar("_Result")


class _Kept:
    handle = None

    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage = tensor.untyped_storage()

    def fetch(self, layout: Layout) -> torch.Tensor:
        return layout.on(self._storage)


class _Saved:
    def __init__(self, block: Block, *, offload: bool, layer: int) -> None:
        self._block = block
        block.scheduler.settle()
        self.handle = block.scheduler.call(_native.save, block.range(), offload, layer)

    def fetch(self, layout: Layout) -> torch.Tensor:
        block, scheduler = self._block, self._block.scheduler
        scheduler.settle()
        hold = scheduler.call(_native.restore, self.handle)
        view = layout.on(block.contents.storage)  # first, or another thread would end the loan
        if scheduler.is_paging and (block.is_let_go or block.role != ACTIVATION):
            scheduler.end_later(Loan(hold, [block]))
        return view


class DeviceMemory:
    """A `Memory`. Tensors on the CPU are left to `CpuMemory`, which hears of no step."""

    notices_writes = serves_strays = False
    has_backward_thread = True
    is_resting = False
    vigil = Vigil.AWAKE
    _rest: Rest | None = None

    def __init__(self, device_memory: Size, *, margin_bytes: int, disk: Sequence[object]) -> None:
        parse_size(device_memory, name="device_memory")
        self._vendor = vendor = vendors.current()
        try:
            devices = vendor.devices()
            self._device = vendor.current_device()
        except Error as error:
            raise Error(f"device_memory needs {vendor.hardware}: {error}") from None
        if torch.__version__ < f"{vendor.oldest_torch}.0.dev0":
            raise Error(
                f"device_memory needs PyTorch {vendor.oldest_torch} or later, "
                f"not {torch.__version__}"
            )
        self._name, whole_bytes, _ = devices[self._device.index or 0]
        budget_bytes = parse_size(device_memory, name="device_memory", whole_bytes=whole_bytes)
        if budget_bytes > whole_bytes:
            raise ValueError(
                f"device_memory={device_memory!r} is more than the {format_size(whole_bytes)} "
                f"that the {self._name} has"
            )
        self._whole_bytes = whole_bytes
        self._host = CpuMemory()
        self._scheduler: Scheduler | None = Scheduler(
            self._device,
            budget_bytes,
            margin_bytes,
            caching.page_bytes(),
            PINNED_BYTES,
            SEGMENT_BYTES,
            tuple(disk),
        )
        self._warned_of_pinning = False
        #: The ids of the parameters that `adopt` has moved here.
        self._moved: set[int] = set()
        self.set_policy(Policy())
        self._undo = ExitStack()
        self._undo.enter_context(arrival.paging_converted_modules(self))
        self._undo.enter_context(arrival.paging_loaded_state(self))
        self._undo.enter_context(replaced(*export_tracer(), _export_holding_weights))
        self._undo.enter_context(caching.expandable_segments())
        vendor.usage(self._device)  # an earlier peak is not this session's

    @property
    def scheduler(self) -> Scheduler:
        if self._scheduler is None:
            raise Error("this session is closed")
        return self._scheduler

    def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        return self.scheduler.call(function, *arguments)

    def check_model(self, model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            if is_dtensor(parameter):
                raise Error(
                    f"{name} is a DTensor. FSDP and tensor parallelism cannot be combined with "
                    "device_memory: they move weights on streams that Ebbtide does not see"
                )
            is_here = all(map(self._is_here, inner_tensors([parameter])))
            if not (parameter.is_cpu or parameter.is_meta or is_here):
                raise Error(
                    f"{name} is on {parameter.device}, but this session is for {self._device}, "
                    f"which was current when it opened: call "
                    f"torch.{self._device.type}.set_device() before that"
                )

    def set_policy(self, policy: Policy) -> None:
        mode = OPTIMIZER_MODES.index(policy.optimizer_mode)
        self.scheduler.call(_native.set_policy, mode, *placement_by_hand(policy), SMALLEST_BYTES)

    # Which tensors

    def _is_here(self, value: object) -> TypeGuard[torch.Tensor]:
        return is_ordinary(value) and not value.is_cpu and value.device == self._device

    def is_movable(self, value: object) -> TypeGuard[torch.Tensor]:
        with torch_private.no_torch_function():
            if not self._is_here(value):
                return self._host.is_movable(value)
            if block := block_of(value):
                return block.scheduler is self._scheduler and not (
                    block.is_sliced or block.is_fixed
                )
            storage = value.untyped_storage()
            may_move = storage.nbytes() >= SMALLEST_BYTES and storage.resizable()
            return may_move and self._vendor.is_in_plain_format(value)

    def storage_key(self, value: object) -> int | None:
        with torch_private.no_torch_function():
            if not self._is_here(value):
                return self._host.storage_key(value)
            block = block_of(value)
            return id(block) if block else None  # all that an update involves is a block

    def is_sole_holder(self, tensor: torch.Tensor) -> bool:
        with torch_private.no_torch_function():
            if not self._is_here(tensor):
                return self._host.is_sole_holder(tensor)
            block = block_of(tensor)
            if block is None or not is_gated(tensor) or self.scheduler.is_pinned(block):
                return False
            return len(block.contents.followers()) == 1 and not block.contents.has_strays()

    def withhold_address(self, tensor: torch.Tensor, withheld: bool) -> None:
        if block := block_of(tensor):
            block.contents.withhold_address(withheld)
        else:
            self._host.withhold_address(tensor, withheld)

    def blank(self, layout: Layout, *, as_state: bool) -> torch.Tensor | None:
        return self._host.blank(layout, as_state=as_state)

    def blank_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        old = block_of(gradient)
        if old is None:
            return self._host.blank_gradient(gradient)
        blank, contents = absent(Layout.of(gradient), self._device)
        contents.dtype = gradient.dtype
        gate(blank, old.scheduler.adopt(contents, Role.GRADIENT, old.key))
        return blank

    def declare(self, tensor: torch.Tensor, role: Role, key: int) -> bool:
        with torch_private.no_torch_function():
            if not self._is_here(tensor):
                return self._host.declare(tensor, role, key)
            return self._declare(tensor, role, key) is not None

    def _declare(self, tensor: torch.Tensor, role: Role, key: int) -> Block | None:
        if block := block_of(tensor):
            if block.scheduler is not self._scheduler and not block.is_sliced:
                self._take_from_closed_session(block)
                return self._declare(tensor, role, key)
            if block.role == ACTIVATION or block.is_fixed or block.is_sliced:
                return None
            if isinstance(tensor, nn.Parameter) and not block.is_followed_by(tensor):
                gate(tensor, block)
            return block
        if not (self.is_movable(tensor) and _may_be_paged(tensor, role)):
            return None
        # To the scheduler, state is what it slices. Another optimizer's moves whole, as weights do.
        role = Role.PARAMETER if role is Role.OPTIMIZER else role
        block = self.scheduler.adopt(Contents(tensor.untyped_storage(), is_present=True), role, key)
        block.contents.dtype = tensor.dtype
        gate(tensor, block)
        if block.contents.has_strays():
            self.scheduler.end_later(self.scheduler.acquire([block], key, True))
        return block

    def _take_from_closed_session(self, block: Block) -> None:
        self.scheduler.call(_native.device_make_room, block.contents.size_bytes)
        block.scheduler.acquire([block], 0, False)
        block.set_free()

    def adopt(
        self, tensors: Iterable[object], role: Role, *, may_change_device: bool = True
    ) -> None:
        found = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]
        with torch_private.no_torch_function():
            moves = may_change_device and role is Role.PARAMETER
            moves = moves and not any(map(self._is_here, inner_tensors(found)))
        for tensor in found:
            if moves:
                self._move_here(tensor)
            with torch_private.no_torch_function():
                for part in filter(self._is_here, inner_tensors([tensor])):
                    self._adopt_here(part, role, is_wrapped=part is not tensor)
        with torch_private.no_torch_function():
            self._host.adopt(filter(is_plain, inner_tensors(found)), role)

    def _adopt_here(self, tensor: torch.Tensor, role: Role, *, is_wrapped: bool) -> None:
        if is_wrapped:  # it is no Parameter, and so is paged on the terms of state
            block = self._declare(tensor, Role.OPTIMIZER, id(tensor))
            if block and can_gate(tensor) and not block.is_followed_by(tensor):
                gate(tensor, block)  # a view, made while the weight was held
        elif role is not Role.OPTIMIZER:
            self._declare(tensor, role, id(tensor))
        elif not block_of(tensor):
            self._declare(tensor, role, 4 * next(_state_keys))

    def _move_here(self, tensor: torch.Tensor) -> None:
        """As `Module.to` does, but with room made for each tensor."""
        with torch_private.no_torch_function():
            parts = inner_tensors([tensor])
            if not (parts and all(map(is_plain, parts))):
                return
            size_bytes = sum(part.nbytes for part in parts)
        self._host.vacate()
        self._make_room(size_bytes)
        self._moved.add(id(tensor))
        gradient, tensor.grad = tensor.grad, None
        if parts[0] is tensor:
            with torch_private.no_torch_function():
                tensor.data = tensor.detach().to(self._device)
        else:  # a wrapper's `.data` does not include what it wraps
            with torch.no_grad():
                moved = tensor.to(self._device)
            if isinstance(tensor, nn.Parameter):
                moved = nn.Parameter(moved, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, moved)
        if gradient is not None:
            tensor.grad = gradient.to(self._device)

    def move_state(self, optimizer: torch.optim.Optimizer) -> None:
        if not getattr(optimizer, "_ebbtide_pages_itself", False):
            arrival.move_state(optimizer, self._moved, self._paged_copy)

    def _paged_copy(self, state: torch.Tensor) -> torch.Tensor:
        self._host.vacate()
        self._make_room(state.nbytes)
        copy = state.to(self._device)
        self.adopt([copy], Role.OPTIMIZER)
        return copy

    def _make_room(self, size_bytes: int) -> None:
        self.scheduler.settle(thoroughly=True)
        self.scheduler.call(_native.device_make_room, size_bytes)

    def vacate(self) -> None:
        pretrained.wrap_saving()  # weights may leave now, and transformers may be newly imported
        self._host.vacate()
        self._make_room(0)

    def expect_unmovable(self, size_bytes: int) -> None:
        self._make_room(size_bytes)

    def make_room(self, size_bytes: int) -> None:
        if not self.is_resting:
            self.scheduler.settle()
            self.scheduler.call(_native.device_make_room, size_bytes)

    def keep(self, tensors: Iterable[object]) -> None:
        """Only DTensors ask for this, and those are refused."""

    # A step

    def begin(self, activity: Activity, claim: bool = False) -> None:
        if activity in (Activity.FORWARD, Activity.EVALUATING):
            if self._vendor.module.is_current_stream_capturing():
                raise Error(
                    f"no {self._device.type.upper()} graph can be captured under device_memory: "
                    "it would keep the addresses of tensors that move"
                )
            self.scheduler.unpin()
        self.scheduler.settle(thoroughly=True)
        if activity is Activity.EVALUATING:
            self.wake()
        self.scheduler.call(_native.begin, activity)

    def check_in(self, key: int, *, begins_pass: bool) -> Vigil:
        vigil = self.vigil = Vigil(self.scheduler.call(_native.check_in, key, begins_pass))
        if vigil is not Vigil.RESTING:
            self.wake()
        elif self._rest is None:
            self._rest, self.is_resting = Rest(self.scheduler), True
        return vigil

    def wake(self) -> None:
        if self._rest is not None:
            gradients = [(t.grad, id(t)) for t in self._rest.tensors if t.is_leaf]
            self.scheduler.call(_native.wake)
            self._end_rest()
            for gradient, key in gradients:
                if self.is_movable(gradient) and torch_private.view_base(gradient) is None:
                    self.declare(gradient, Role.GRADIENT, key)
            self._make_room(0)

    def _end_rest(self) -> None:
        if self._rest is not None:
            self._rest.end()
        self._rest, self.is_resting = None, False

    def end_step(self) -> None:
        self._end_rest()
        self.scheduler.unpin()
        self.scheduler.settle(thoroughly=True)
        self.scheduler.call(_native.end_step)
        if not self._warned_of_pinning:
            self._warn_if_not_pinned()

    def _warn_if_not_pinned(self) -> None:
        if size_bytes := self.scheduler.call(_native.report)["peak_pageable_bytes"]:
            self._warned_of_pinning = True
            message = (
                f"The {self._vendor.back_end} driver refused to pin {format_size(size_bytes)} of "
                "host memory. Ebbtide uses ordinary memory instead, so transfers are slower and "
                "may hold up the computation."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def hold(self, tensors: Sequence[torch.Tensor], *, key: int, write: bool) -> object:
        with torch_private.no_torch_function():
            on_host = [tensor for tensor in tensors if not self._vendor.has(tensor)]
            return (
                Hold(self.scheduler, tensors, key=key, write=write),
                self._host.hold(on_host, key=key, write=write) if on_host else None,
            )

    def store(self, tensor: torch.Tensor, *, offload: bool, layer: int) -> Stored:
        if not self._vendor.has(tensor):
            return _Kept(tensor)
        block = block_of(tensor) or self.scheduler.adopt(
            Contents(tensor.untyped_storage(), is_present=True), ACTIVATION, 0
        )
        return _Saved(block, offload=offload, layer=layer)

    def expect_writes(self, tensor: torch.Tensor) -> None:
        if (block := block_of(tensor)) and block.role == ACTIVATION:
            block.may_have_changed = True

    def gradient_ready(self, gradient: torch.Tensor, key: int) -> None:
        with torch_private.no_torch_function():
            block = self._declare(gradient, Role.GRADIENT, key) if self._is_here(gradient) else None
        # Until the next point, since DDP reads it straight after this.
        self.scheduler.end_later(self.scheduler.acquire([block] if block else [], key + 1, False))

    # Afterwards

    def report(self) -> Report:
        counts = self.scheduler.call(_native.report)
        device = from_counts(
            DeviceReport,
            counts,
            name=self._name,
            optimizer_mode=OPTIMIZER_MODES[counts["state_mode"]],
            favored_optimizer_mode=OPTIMIZER_MODES[counts["favoured_mode"]],
        )
        host = self._host.report()
        return dataclasses.replace(host, device=device, **{n: counts[n] for n in OF_THE_STEPS})

    def last_step(self) -> dict[str, Any]:
        step = self.scheduler.call(_native.report) | self.scheduler.call(_native.last_step)
        step["whole_device_bytes"] = self._whole_bytes
        return step | {"ram_budget_bytes": self._host.report().budget_bytes}

    def close(self) -> None:
        scheduler, self._scheduler = self.scheduler, None
        try:
            self._end_rest()
            scheduler.close()
            if not (scheduler.updates or scheduler.is_paging):
                sliced.bring_back([block for block in scheduler.live_blocks() if block.is_sliced])
        finally:
            self._host.close()
            self._undo.close()


def _may_be_paged(tensor: torch.Tensor, role: Role) -> bool:
    """Buffers and autocast's copies of weights stay: C++ code uses them, and they change."""
    if not (can_gate(tensor) and is_dense(tensor)) or tensor.is_inference():
        return False
    if role is Role.PARAMETER:
        return isinstance(tensor, nn.Parameter)
    fills_storage = tensor.nbytes == tensor.untyped_storage().nbytes()
    return fills_storage and not tensor.requires_grad


def _export_holding_weights(stock: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    """A strict export's graph cannot break at a gate, and its tracer copies the weights."""
    with paging.resident(*(f.parameters() if isinstance(f, nn.Module) else ()), write=True):
        return stock(f, *args, **kwargs)
