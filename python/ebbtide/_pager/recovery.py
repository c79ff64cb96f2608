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

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _native
from .._base import torch_private
from .._base.errors import Error, StorageError
from .._base.ranks import local
from .._base.tensors import (
    RAM,
    SMALLEST_BLOCK_BYTES,
    TO_THE_END,
    Activity,
    is_dense,
    is_ordinary,
)
from . import paging
from .memory import Wandering
from .pending import Pending

_HALF_UPDATED = "an update was left half done"


class _Unfinished(threading.local):
    def __init__(self) -> None:
        self.changes: dict[Callable[[], None], None] = {}


_unfinished = _Unfinished()
_Place = torch.UntypedStorage | Wandering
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
    pager = paging.pager
    if pager is None:
        complete(commit)
        return
    with pager.pending.lock:
        try:
            complete(commit)
            if activity is not None:
                pager.memory.begin(activity)
            pager.pending.finish_urgent()
        except BaseException:
            complete(pager.pending.guard_urgent)
            raise


def finish_updates(*, if_any_of: Iterable[torch.Tensor] | None = None) -> None:
    """Finish every update that has begun. A signal handler may call this in the middle of one."""
    for change in list(_unfinished.changes):
        complete(change)
    if paging.pager and (if_any_of is None or paging.pager.pending.updates_any(if_any_of)):
        paging.pager.finish_updates()


def finish_changes() -> None:
    """The updates, and the scalings that gradients still carry."""
    finish_updates()
    if paging.pager:
        paging.pager.pending.finish_all()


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
        if not paging.pager:
            raise
        _spoil(paging.pager.pending.abandon(), f"{_HALF_UPDATED} ({error})")


def is_any_damaged(values: Iterable[object]) -> bool:
    return any(map(_is_damaged, map(_lasting, _storages(values))))


def abandon_step(optimizer: torch.optim.Optimizer, error: StorageError) -> None:
    """A stock optimizer's step has stopped halfway, and cannot go on."""
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    _spoil(_storages(parameters), f"{_HALF_UPDATED} ({error})")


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
        _discard(map(local, targets))
        yield
    for parameter in parameters:
        if parameter.grad is not None and _is_lost(parameter.grad):
            parameter.grad = None


def _is_lost(gradient: torch.Tensor) -> bool:
    with paging.pager.pending.unseen(gradient) if paging.pager else nullcontext():
        places = map(_lasting, _storages([gradient]))
        return any(place in _spoiled or _is_damaged(place) for place in places)


def close_and_catch_up(close: Callable[[], None], pending: Pending) -> None:
    """Close the memory, and then make the updates that a full disk was holding up."""
    moving = {p: cause for p, cause in _spoiled.items() if not isinstance(p, torch.UntypedStorage)}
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
        _spoiled.update((place.storage, cause) for place, cause in moving.items())
        complete(pending.finish_all)


def _storages(values: Iterable[object]) -> list[torch.UntypedStorage]:
    with torch_private.no_torch_function():  # or a guard would ask for the pending update
        return [
            value.untyped_storage()
            for value in map(local, values)
            if isinstance(value, torch.Tensor) and torch_private.has_storage(value)
        ]


def _lasting(storage: torch.UntypedStorage) -> _Place:
    return paging.wandering.get(torch_private.implementation(storage)) or storage


def _is_damaged(place: _Place) -> bool:
    if not isinstance(place, torch.UntypedStorage):
        return place.is_damaged()
    try:
        return _native.is_damaged(RAM, (place.data_ptr(), 0, 0))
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


def _discard(tensors: Iterable[torch.Tensor]) -> None:
    """Drop the bytes that these tensors fill, joined where they are cut from one buffer."""
    spans: dict[torch.UntypedStorage, list[tuple[int, int]]] = {}
    with torch_private.no_torch_function():
        for tensor in filter(is_dense, filter(is_ordinary, tensors)):
            start = int(tensor.storage_offset()) * tensor.itemsize
            spans.setdefault(tensor.untyped_storage(), []).append((start, start + tensor.nbytes))
    for storage, found in spans.items():
        place = _lasting(storage)
        for start, end in _joined(found):
            if not isinstance(place, torch.UntypedStorage):
                place.discard(start, end - start)
            elif place.device.type == "cpu" and place.nbytes() >= SMALLEST_BLOCK_BYTES:
                end = TO_THE_END if end == place.nbytes() else end
                _native.discard(RAM, (place.data_ptr(), start, end - start))


def _joined(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if joined and joined[-1][1] >= start:
            start, earlier_end = joined.pop()
            end = max(end, earlier_end)
        joined.append((start, end))
    return joined
