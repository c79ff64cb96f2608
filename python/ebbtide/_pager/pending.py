"""Changes to tensors that have been asked for and not yet made: updates, and clipping's scalings.

A change may wait only if its tensors can be guarded and are the only ways to their memory. It is
made when one of them is first wanted, by whichever thread.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from .._base import threads, torch_private
from .._base.ranks import local
from .._base.tensors import has_strides, is_dense, tensors_in
from . import guard
from .memory import Memory
from .update import Scaling, Update


class _Entry(NamedTuple):
    tensors: Callable[[], Sequence[torch.Tensor]]
    may_wait: bool


class _Guarded(NamedTuple):
    storage_key: int | None
    is_sole_holder: bool


class Pending:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.lock = threading.RLock()
        self._updates: dict[Update, _Entry] = {}  # in order
        self._scalings: dict[Update, _Entry] = {}
        self._by_storage: dict[int | None, dict[Update, None]] = {}
        # These two are by the tensor's id, since a scaling does not keep its gradient alive. Read
        # them through `_scaling` and `_guard_of`: Ctrl-C can leave the entry of a dead one behind.
        self._scaling_of: dict[int, Scaling] = {}
        self._guarded: dict[int, _Guarded] = {}
        self._refusals: dict[int | None, Callable[[torch.Tensor], None]] = {}

    def __bool__(self) -> bool:
        return bool(self._updates or self._scalings)

    @property
    def has_updates(self) -> bool:
        return bool(self._updates)

    def updates_any(self, tensors: Iterable[torch.Tensor]) -> bool:
        keys = (self._key(local(tensor)) for tensor in tensors) if self._updates else ()
        return any(c in self._updates for key in keys for c in self._by_storage.get(key, ()))

    def may_wait(self, tensor: torch.Tensor) -> bool:
        if guarded := self._guard_of(tensor):
            return guarded.is_sole_holder
        return guard.can_guard(tensor) and self._memory.is_sole_holder(tensor)

    # Asking for changes. Repeating these does no harm.

    def add_update(self, update: Update, tensors: Sequence[torch.Tensor], may_wait: bool) -> None:
        """If it may wait, the tensors are one parameter, its gradient and its state."""
        self._add(self._updates, update, _Entry(lambda: tensors, may_wait))
        # The update has taken the factor along, so it must find the gradient as it is.
        for scaling in filter(None, map(self._scaling, tensors)) if self._scalings else ():
            for key in scaling.storage_keys:
                in_order = sorted(self._by_storage[key], key=self._scalings.__contains__)
                self._by_storage[key] = dict.fromkeys(in_order)

    def add_scaling(self, scaling: Scaling, gradient: torch.Tensor, may_wait: bool) -> None:
        name = id(gradient)
        reference = weakref.ref(gradient, lambda _: self._forget_gradient(name))
        self._scaling_of[name] = scaling
        entry = _Entry(lambda: [] if (alive := reference()) is None else [alive], may_wait)
        self._add(self._scalings, scaling, entry)

    def _add(self, entries: dict[Update, _Entry], change: Update, entry: _Entry) -> None:
        entries[change] = entry
        for key in change.storage_keys:
            self._by_storage.setdefault(key, {})[change] = None
        if entry.may_wait:
            self._guard_tensors(entry)

    def _guard_tensors(self, entry: _Entry) -> None:
        for tensor in filter(guard.can_guard, entry.tensors()):
            key = self._key(tensor)
            if key in self._by_storage:  # else the change works on a copy
                guarded = self._guard_of(tensor) or _Guarded(key, entry.may_wait)
                self._guarded[id(tensor)] = guarded
                guard.guard(tensor, self)

    def finish_urgent(self) -> None:
        """Make the changes that may not wait, and complete the guards of the others."""
        entries = [*self._updates.items(), *self._scalings.items()]
        waiting = [tensor for _, entry in entries if entry.may_wait for tensor in entry.tensors()]
        if waiting and not threads.others_have_moved_on():
            self.finish_all()
            return
        for tensor in waiting:
            self._withhold_address(tensor, True)
        self._finish([change for change, entry in entries if not entry.may_wait])

    def guard_urgent(self) -> None:
        """After that has failed: hide them as well as can be done."""
        for entry in [*self._updates.values(), *self._scalings.values()]:
            if not entry.may_wait:
                self._guard_tensors(entry)

    def factor_for_update(self, gradient: torch.Tensor, parameter: torch.Tensor) -> float:
        """The factor that an update can take along from this gradient. Otherwise it is applied."""
        scaling = self._scaling(gradient)
        with torch_private.no_subclass_function():
            is_alike = is_dense(parameter) and has_strides(gradient, parameter.stride())
        if scaling and not scaling.has_begun and is_alike and self.may_wait(gradient):
            return scaling.factor
        self.finish_for([gradient])
        return 1.0

    @contextmanager
    def unseen(self, gradient: torch.Tensor) -> Iterator[None]:
        """Lets this thread take the address of a gradient that carries a factor."""
        if self._scaling(gradient) is None:
            yield
            return
        try:
            self._withhold_address(gradient, False)
            with torch_private.no_subclass_function():
                yield
        finally:
            self._withhold_address(gradient, True)

    @contextmanager
    def refusing_aliases(
        self, weight: torch.Tensor, refuse: Callable[[torch.Tensor], None]
    ) -> Iterator[None]:
        """This weight has changed early. What was saved as its `.data` has no version to tell."""
        if (key := self._key(weight)) is not None:
            self._refusals[key] = refuse
        try:
            yield
        finally:
            self._refusals.pop(key, None)

    # Making them

    def finish_for(self, values: Iterable[object]) -> None:
        """Make the changes that involve any of these tensors, or of the lists among them."""
        for tensor in tensors_in(values) if self or self._refusals else ():
            if self._refusals and isinstance(tensor, torch.nn.Parameter) and not self:
                continue
            key = self._key(local(tensor))
            if changes := self._by_storage.get(key):
                self._finish(changes)
            elif refuse := self._refusals.get(key):
                refuse(tensor)

    def finish_updates(self) -> None:
        self._finish(self._updates)

    def finish_all(self) -> None:
        self._finish([*self._updates, *self._scalings])

    def reveal(self, tensor: torch.Tensor) -> None:
        with self.lock:
            self.finish_for([tensor])
            self._release(tensor)

    def zero(self, gradient: torch.Tensor) -> bool:
        """See `Keeper`. A pending update keeps the old memory, and the gradient gets new."""
        with self.lock:
            guarded = self._guard_of(gradient)
            if guarded is None or not guarded.is_sole_holder or gradient.requires_grad:
                return False
            changes = list(self._by_storage.get(guarded.storage_key, ()))
            readers = [self._updates[change] for change in changes if change in self._updates]
            if any(not entry.may_wait or entry.tensors()[1] is not gradient for entry in readers):
                return False
            if scaling := self._scaling(gradient):
                self._forget(scaling)
            if not readers:
                self._release(gradient)
                return False
            blank = self._memory.blank_gradient(gradient)
            self._release(gradient)
            gradient.data = blank
            torch.autograd.graph.increment_version(gradient)
            return True

    def _scaling(self, gradient: torch.Tensor) -> Scaling | None:
        scaling = self._scaling_of.get(id(gradient))
        entry = self._scalings.get(scaling) if scaling else None
        return scaling if entry and entry.tensors() else None

    def _guard_of(self, tensor: torch.Tensor) -> _Guarded | None:
        return self._guarded.get(id(tensor)) if guard.is_guarded(tensor) else None

    def _key(self, tensor: torch.Tensor) -> int | None:
        guarded = self._guard_of(tensor)
        return guarded.storage_key if guarded else self._memory.storage_key(tensor)

    def _finish(self, changes: Iterable[Update]) -> None:
        with self.lock:
            for change in list(changes):
                if change in self._updates or change in self._scalings:
                    change.run()
                    self._forget(change)

    def _forget(self, change: Update) -> None:
        """Ctrl-C may cut this short, and a signal handler may have done it already."""
        entry = self._updates.get(change) or self._scalings.get(change)
        for tensor in entry.tensors() if entry and (self._guarded or self._scaling_of) else ():
            if self._scaling_of.get(id(tensor)) is change:
                self._scaling_of.pop(id(tensor), None)
            guarded = self._guard_of(tensor)
            if guarded and self._by_storage.get(guarded.storage_key, {}).keys() <= {change}:
                self._release(tensor)
        for key in change.storage_keys:
            sharers = self._by_storage.get(key, {})
            sharers.pop(change, None)
            if not sharers:
                self._by_storage.pop(key, None)
        self._updates.pop(change, None)
        self._scalings.pop(change, None)

    def _withhold_address(self, tensor: torch.Tensor, withheld: bool) -> None:
        if (guarded := self._guard_of(tensor)) and guarded.is_sole_holder:
            self._memory.withhold_address(tensor, withheld)

    def _release(self, tensor: torch.Tensor) -> None:
        self._withhold_address(tensor, False)
        guard.release(tensor)
        self._guarded.pop(id(tensor), None)

    def _forget_gradient(self, name: int) -> None:
        guard.forget(name)
        self._guarded.pop(name, None)
        if scaling := self._scaling_of.pop(name, None):
            self._forget(scaling)

    # Giving up

    def release_all(self) -> None:
        """For a caller that is about to make or abandon every change."""
        for entry in [*self._updates.values(), *self._scalings.values()]:
            for tensor in entry.tensors():
                self._release(tensor)

    def abandon(self) -> list[torch.UntypedStorage]:
        """Give up the changes. Returns the storages that they leave behind the others."""
        with self.lock:
            changes = [*self._updates, *self._scalings]
            storages = [storage for change in changes for storage in change.storages]
            for change in changes:
                self._forget(change)
        return storages
