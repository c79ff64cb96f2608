"""Keeps half-changed state from being trained on or saved.

A change that can be finished is finished first. The storages of one that cannot are *spoiled*:
steps and saves refuse them until a checkpoint has been loaded into them.
"""

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _native
from .._base.errors import Error, StorageError
from .._base.ranks import local
from .._base.tensors import Activity, ByteRange, byte_range, is_dense, is_movable
from .._device import direct
from .._device.memory import Memory, memory_on
from . import paging

if TYPE_CHECKING:
    from .pending import Pending

_TO_THE_END = 2**64 - 1
_HALF_UPDATED = "an update was left half done"


class _Unfinished(threading.local):
    def __init__(self) -> None:
        self.changes: dict[Callable[[], None], None] = {}


_unfinished = _Unfinished()
_Place = torch.UntypedStorage | Memory
_spoiled: weakref.WeakKeyDictionary[_Place, str] = weakref.WeakKeyDictionary()


def complete(change: Callable[[], None]) -> None:
    """Make all of a change, even at Ctrl-C. Making it again must do no harm."""
    try:
        _unfinished.changes[change] = None
        change()
    except BaseException:
        change()
        _unfinished.changes.pop(change, None)
        raise
    _unfinished.changes.pop(change, None)


def change_tensors(commit: Callable[[], None], activity: Activity | None = None) -> None:
    """Run all of `commit`, which adds pending changes, and make those that may not wait."""
    tracker = paging.tracker
    if tracker is None:
        complete(commit)
        return
    with tracker.pending.lock:
        try:
            complete(commit)
            if activity is not None:
                tracker.memory.begin(activity)
            tracker.pending.finish_urgent()
        except BaseException:
            complete(tracker.pending.guard_urgent)
            raise


def finish_updates() -> None:
    """Finish every update that has begun. A signal handler may call this in the middle of one."""
    for change in list(_unfinished.changes):
        complete(change)
    if paging.tracker:
        paging.tracker.finish_updates()


def finish_changes() -> None:
    """The updates, and the scalings that gradients still carry."""
    finish_updates()
    if paging.tracker:
        paging.tracker.pending.finish_all()


class UnreturnedCall:
    """The gradients of a call that has had its effect, and has not yet returned."""

    def __init__(self, gradients: Iterable[torch.Tensor]) -> None:
        self._versions = [(weakref.ref(gradient), _version(gradient)) for gradient in gradients]

    def had(self, gradients: list[torch.Tensor]) -> bool:
        return len(gradients) == len(self._versions) and all(
            reference() is gradient and version == _version(gradient)
            for (reference, version), gradient in zip(self._versions, gradients, strict=True)
        )


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def check_sound(values: Iterable[object]) -> None:
    """Raises if any of the tensors among `values` is spoiled."""
    if not _spoiled:
        return
    for storage in _storages(values):
        if cause := _spoiled.get(_lasting(storage)) or _spoiled.get(storage):
            raise Error(
                f"{cause}, so this model and its optimizer cannot be trained or saved: "
                "restore both with ebbtide.load(), or build them anew"
            )


def finish_or_abandon_updates() -> None:
    """Before a load, which is the way out of an update that cannot be finished."""
    try:
        finish_updates()
    except StorageError as error:
        if not paging.tracker:
            raise
        _spoil(paging.tracker.pending.abandon(), f"{_HALF_UPDATED} ({error})")


@contextmanager
def spoiling(tensors: Iterable[object], cause: str) -> Iterator[None]:
    """The tensors are spoiled until the block has ended well, and sound afterwards."""
    tensors = list(tensors)
    places = list(map(_lasting, _storages(tensors)))
    _spoil(_storages(tensors), cause)
    yield
    for place in (*places, *_storages(tensors)):
        _spoiled.pop(place, None)


@contextmanager
def overwriting(
    targets: Iterable[torch.Tensor], parameters: Iterable[torch.Tensor]
) -> Iterator[None]:
    """For a block that fills every target, whose contents go at once. Afterwards `parameters` lose
    the gradients of an update that was abandoned."""
    targets = list(targets)
    with spoiling(targets, "a checkpoint was only partly loaded"):
        for covered in _covered_ranges(targets):
            _native.discard(covered)
        direct.discard(map(local, targets))
        yield
    for parameter in parameters:
        if parameter.grad is not None and _is_lost(parameter.grad):
            parameter.grad = None


def _is_lost(gradient: torch.Tensor) -> bool:
    with paging.tracker.pending.unseen(gradient) if paging.tracker else nullcontext():
        is_lost = (_lasting(s) in _spoiled or _is_damaged(s) for s in _storages([gradient]))
        return any(is_lost) or direct.is_damaged(local(gradient))


def close_and_catch_up(close: Callable[[], None], pending: "Pending") -> None:
    """Close the runtime, and then make the updates that a full disk was holding up."""
    moving = [(place, cause) for place, cause in _spoiled.items() if isinstance(place, Memory)]
    try:
        pending.release_all()
        close()
    except BaseException:
        # No checksum guards these any longer. This is rare enough to search the whole process.
        tensors = (item for item in gc.get_objects() if issubclass(type(item), torch.Tensor))
        if damaged := list(filter(_is_damaged, _storages(tensors))):
            _spoil(pending.abandon(), _HALF_UPDATED)
            _spoil(damaged, "a tensor was damaged on disk")
        raise
    finally:
        _spoiled.update((memory.storage, cause) for memory, cause in moving)
        complete(pending.finish_all)


def _storages(values: Iterable[object]) -> list[torch.UntypedStorage]:
    with torch._C.DisableTorchFunction():  # or a guard would ask for the pending update
        return [
            value.untyped_storage()
            for value in map(local, values)
            if isinstance(value, torch.Tensor) and torch._C._has_storage(value)
        ]


def _lasting(storage: torch.UntypedStorage) -> _Place:
    """A tensor that is paged on a device gets another storage each time that it moves."""
    return memory_on(storage) or storage


def _is_damaged(storage: torch.UntypedStorage) -> bool:
    try:
        return _native.is_damaged(storage.data_ptr())
    except RuntimeError:  # a wrapper's storage has no address
        return False


def _spoil(storages: Iterable[torch.UntypedStorage], cause: str) -> None:
    _guard_every_optimizer()
    _spoiled.update(dict.fromkeys(map(_lasting, storages), cause))


@functools.cache
def _guard_every_optimizer() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, *_: check_sound(_stepped_by(optimizer)))


def _stepped_by(optimizer: torch.optim.Optimizer) -> Iterator[object]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter)
            yield from (parameter, parameter.grad)
            yield from state.values() if isinstance(state, dict) else ()


def _covered_ranges(tensors: Iterable[torch.Tensor]) -> list[ByteRange]:
    """The bytes that these tensors fill without a gap, as when they are cut from one buffer."""
    dense = sorted(
        (*byte_range(tensor), tensor.untyped_storage().nbytes())
        for tensor in tensors
        if is_movable(tensor) and is_dense(tensor)
    )
    ranges: list[ByteRange] = []
    for storage, start, size_bytes, storage_bytes in dense:
        end = _TO_THE_END if start + size_bytes == storage_bytes else start + size_bytes
        if ranges and ranges[-1][0] == storage and sum(ranges[-1][1:]) >= start:
            _, start, earlier_bytes = ranges.pop()
            end = max(end, start + earlier_bytes)
        ranges.append((storage, start, end - start))
    return ranges
