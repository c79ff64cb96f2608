"""The memory of a model that computes on the CPU. Its tiers are RAM and disk."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard, TypeVar

import torch

from .. import _native
from .._base import torch_private
from .._base.errors import Error
from .._base.tensors import (
    DTYPE_CODES,
    RAM,
    SMALLEST_BLOCK_BYTES,
    Activity,
    Layout,
    Role,
    Vigil,
    byte_range,
    has_other_holders,
    inner_tensors,
    is_dense,
    is_movable,
    is_plain,
    storage_address,
    storage_of,
    tensors_in,
)
from .._pager import guard
from .._pager.policy import Policy, placement_by_hand
from .._trace.report import Report, from_counts
from . import allocator
from .arrays import LiveArrays
from .saved import Copier, HostStored

_Result = TypeVar("_Result")

# State is named by a count: unlike a gradient, it is not made anew in every step.
_state_keys = itertools.count(1)


class CpuMemory:
    """See the protocol `Memory`."""

    notices_writes = serves_strays = True
    has_backward_thread = False
    is_resting = False
    vigil = Vigil.AWAKE

    def __init__(self) -> None:
        self._hooked = allocator.hook_failure() is None
        self._store = HostStored if self._hooked else Copier().store

    def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        return function(RAM, *arguments)

    def check_model(self, model: torch.nn.Module) -> None:
        for name, parameter in model.named_parameters():
            if not (parameter.is_cpu or parameter.is_meta):
                raise Error(f"{name} is on {parameter.device}: give the session a device_memory")

    def set_policy(self, policy: Policy) -> None:
        _native.set_policy(RAM, 0, *placement_by_hand(policy), 0)

    def is_movable(self, value: object) -> TypeGuard[torch.Tensor]:
        return is_movable(value)

    def storage_key(self, value: object) -> int | None:
        return storage_address(value) if is_plain(value) else None

    def is_sole_holder(self, tensor: torch.Tensor) -> bool:
        if not (is_movable(tensor) and is_dense(tensor)) or has_other_holders(tensor):
            return False
        storage = tensor.untyped_storage()
        return _owns_its_memory(storage) and not storage.is_shared()

    def withhold_address(self, tensor: torch.Tensor, withheld: bool) -> None:
        guard.withhold_address(torch_private.storage_id(tensor), withheld)

    def blank(self, layout: Layout, *, as_state: bool) -> torch.Tensor | None:
        if layout.size_bytes < SMALLEST_BLOCK_BYTES:
            return None
        return _blank(layout, *((Role.OPTIMIZER, next(_state_keys)) if as_state else ()))

    def blank_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        return _blank(Layout(gradient.dtype, gradient.shape, gradient.stride()))

    def declare(self, tensor: torch.Tensor, role: Role, key: int) -> bool:
        return _native.declare(storage_address(tensor), role, key)

    def adopt(
        self, tensors: Iterable[object], role: Role, *, may_change_device: bool = True
    ) -> None:
        sharers: dict[int, list[torch.Tensor]] = {}
        for tensor in filter(is_movable, inner_tensors(tensors_in(tensors))):
            sharers.setdefault(storage_address(tensor), []).append(tensor)
        arrays = LiveArrays()
        for group in sharers.values():
            key = next(_state_keys) if role is Role.OPTIMIZER else id(group[0])
            if not self.declare(group[0], role, key):
                self._move_in(group, role, key, arrays)
            elif _owns_its_memory(storage := group[0].untyped_storage()):
                _mark_as_owner(storage)

    def _move_in(
        self, sharers: list[torch.Tensor], role: Role, key: int, arrays: LiveArrays
    ) -> None:
        """Give one storage a copy of its bytes that the pool owns, under it, so that every view
        follows, known to us or not. Memory that has a user who would not follow stays as it is."""
        has_views = has_other_holders(sharers[0], tensors=len(set(map(id, sharers))))
        storage = sharers[0].untyped_storage()
        may_be_lent = has_views or not storage.resizable()
        if storage.is_shared() or (may_be_lent and arrays.overlap(storage)):
            return
        if storage.resizable() and self._hooked:
            storage.resize_(storage.nbytes())
            if self.declare(sharers[0], role, key):
                _mark_as_owner(storage)
                _native.vacate()
                return
        if torch_private.swap_memory:
            other = _copy_in_pool(storage, role, key)
            torch_private.swap_memory(storage, other)
            _mark_as_owner(storage)
            if has_views:  # a slice of the storage would still point into the old memory
                vars(storage)["_ebbtide_old_memory"] = other
        elif not has_views:  # an older PyTorch can only rebind the tensors that we know
            copy = _copy_in_pool(storage, role, key)
            for tensor in sharers:
                tensor.data = Layout.of(tensor).on(copy)

    def move_state(self, optimizer: torch.optim.Optimizer) -> None:
        """No parameter changes its device here."""

    def vacate(self) -> None:
        _native.vacate()

    def expect_unmovable(self, size_bytes: int) -> None:
        _native.vacate(size_bytes)  # before training starts, the allocator cannot evict weights
        self.begin(Activity.AWAITING_BACKWARD)  # what is made while idle may be born on disk

    def make_room(self, size_bytes: int) -> None:
        """The allocator does."""

    def keep(self, tensors: Iterable[object]) -> None:
        storages = {storage_address(t): t.untyped_storage() for t in filter(is_movable, tensors)}
        for storage in storages.values():
            if storage.resizable() and not storage.is_shared():
                self.expect_unmovable(storage.nbytes())
                storage.resize_(storage.nbytes())
                self.begin(Activity.IDLE)

    def begin(self, activity: Activity, claim: bool = False) -> None:
        _native.begin(RAM, activity, claim)

    def check_in(self, key: int, *, begins_pass: bool) -> Vigil:
        return Vigil.AWAKE  # beside a CPU's own computing, the hooks cost little

    def wake(self) -> None:
        """It never rests."""

    def end_step(self) -> None:
        _native.end_step(RAM)

    def hold(self, tensors: Sequence[torch.Tensor], *, key: int, write: bool) -> object:
        return _native.hold(RAM, key, list(map(byte_range, tensors)), write)

    def store(self, tensor: torch.Tensor, *, offload: bool, layer: int) -> HostStored:
        return self._store(tensor, offload=offload, layer=layer)

    def expect_writes(self, tensor: torch.Tensor) -> None:
        """Any write is noticed."""

    def gradient_ready(self, gradient: torch.Tensor, key: int) -> None:
        if not self._hooked and not self.declare(gradient, Role.GRADIENT, key):
            self._move_in([gradient], Role.GRADIENT, key, LiveArrays())
        address, offset_bytes, _ = byte_range(gradient)
        summable = offset_bytes == 0 and gradient.dtype in DTYPE_CODES
        count = gradient.numel() if summable else 0
        _native.gradient_ready(address, key, DTYPE_CODES.get(gradient.dtype, 0), count)

    def report(self) -> Report:
        return from_counts(Report, _native.report(RAM))

    def last_step(self) -> dict[str, Any]:
        return _native.report(RAM) | _native.last_step(RAM)

    def close(self) -> None:
        _native.close_session()


def _blank(layout: Layout, *identity: int) -> torch.Tensor:
    return layout.on(_mark_as_owner(storage_of(_native.make(layout.size_bytes, 0, *identity))))


def _copy_in_pool(storage: torch.UntypedStorage, role: Role, key: int) -> torch.UntypedStorage:
    return _mark_as_owner(storage_of(_native.make(storage.nbytes(), storage.data_ptr(), role, key)))


def _owns_its_memory(storage: torch.UntypedStorage) -> bool:
    """Else the memory was lent by something that no count shows, such as an array."""
    return storage.resizable() or hasattr(storage, "_ebbtide_owns_its_memory")


def _mark_as_owner(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """What the pool makes is not resizable, and nor is what NumPy has once seen."""
    storage._ebbtide_owns_its_memory = True  # type: ignore[attr-defined]
    return storage
