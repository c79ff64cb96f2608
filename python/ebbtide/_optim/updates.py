"""Announces a step's updates, as few as can be: each costs the host more than a small tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .._base import torch_private
from .._base.ranks import is_dtensor, local
from .._base.tensors import has_other_holders, is_movable
from .._pager import paging
from .._pager.pending import Pending
from .._pager.update import Arrays, Task, Update, UpdateOptions, Updater
from .state import updater_for


class Work(NamedTuple):
    parameter: torch.Tensor
    gradient: torch.Tensor
    state: Arrays
    options: UpdateOptions


@dataclass
class _Batch:
    updater: Updater
    may_wait: bool
    tasks: list[Task] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)
    #: Of the parameters. Two updates of the same memory must be made one after the other.
    storages: set[int] = field(default_factory=set)


class Updates:
    """Making this changes no tensor. With `overlaps`, those that can wait each stand alone."""

    def __init__(self, work: Sequence[Work], *, overlaps: bool) -> None:
        pending = self._pending = paging.pager.pending if paging.pager else None
        with torch_private.no_subclass_function():
            parts = [(item, part) for item in work if (part := local(item.parameter)).numel()]
            updaters = [updater_for(part) for _, part in parts]
        # First, because a task holds its memory.
        waits = [pending is not None and overlaps and _may_wait(item, pending) for item, _ in parts]
        torch.autograd.graph.increment_version([item.parameter for item, _ in parts])
        batches: list[_Batch] = []
        latest: dict[object, _Batch] = {}
        for (item, part), updater, may_wait in zip(parts, updaters, waits, strict=True):
            arrays = [part, local(item.gradient), *item.state]
            task = _task(updater, id(item.parameter), item.options, arrays, pending)
            batch, storage = latest.get(task.venue), torch_private.storage_id(part)
            if may_wait or batch is None or storage in batch.storages:
                batches.append(batch := _Batch(updater, may_wait))
                if not may_wait:
                    latest[task.venue] = batch
            batch.tasks.append(task)
            batch.storages.add(storage)
            if pending is not None:
                batch.tensors += [array for array in arrays if array is not None]
        # In the order in which they will run, by which the scheduler looks ahead.
        batches.sort(key=lambda batch: batch.may_wait)
        self._updates: list[tuple[Update, list[torch.Tensor], bool]] = [
            (batch.updater.announce(batch.tasks), batch.tensors, batch.may_wait)
            for batch in batches
        ]

    def commit(self) -> None:
        """Make them, or under a session leave that to it. Repeating does no harm."""
        for update, tensors, may_wait in self._updates:
            if self._pending is None:
                update.run()
            else:
                self._pending.add_update(update, tensors, may_wait)


def _may_wait(item: Work, pending: Pending) -> bool:
    if is_dtensor(item.parameter) or not all(map(pending.may_wait, item[:2])):
        return False
    return all(a is None or pending.may_wait(a) or _is_small_and_own(a) for a in item.state)


def _is_small_and_own(array: torch.Tensor) -> bool:
    """Packed state may be too small to move though its parameter is not. It can be guarded."""
    if type(array) is not torch.Tensor or not array.is_cpu:
        return False
    if is_movable(array) or has_other_holders(array):
        return False
    storage = array.untyped_storage()
    return storage.resizable() and not storage.is_shared()


def _task(
    updater: Updater, key: int, options: UpdateOptions, arrays: Arrays, pending: Pending | None
) -> Task:
    if not pending:
        return updater.task(key, options, arrays)
    parameter, gradient = arrays[:2]
    options = options._replace(gradient_scale=pending.factor_for_update(gradient, parameter))
    with pending.unseen(gradient):
        return updater.task(key, options, arrays)
