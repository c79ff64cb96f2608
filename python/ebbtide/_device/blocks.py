"""The blocks of a device, and for how long PyTorch uses each."""

import atexit
import collections
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .. import _native
from .._base import torch_private
from .._base.dispatch_keys import set_class
from .._base.tensors import TO_THE_END, plain_type
from . import vendors
from .contents import Callbacks, Contents, contents_of
from .interrupts import Uninterrupted

#: ebb_role has it, but nothing is declared with it.
ACTIVATION = 0

#: ebb_notice_kind
_CHANGED, _LET_GO = 1, 2

# Some activations are held for long, by a cache of the model's, so each point looks at only a few.
_ACTIVATIONS_PER_POINT = 16

_Result = TypeVar("_Result")

#: A live block lasts as long as its tensors do.
_followed: "set[Block]" = set()


def block_of(tensor: torch.Tensor) -> "Block | None":
    contents = contents_of(tensor)
    return contents.block() if contents and contents.block else None


class Block:
    """Dropping it gives up the scheduler's handle."""

    def __init__(
        self,
        scheduler: "Scheduler",
        handle: "_native.Handle",
        contents: Contents,
        role: int,
        key: int = 0,
        *,
        is_fixed: bool = False,
        is_sliced: bool = False,
    ) -> None:
        self.scheduler, self.handle, self.contents = scheduler, handle, contents
        self.role, self.key, self.is_fixed = role, key, is_fixed
        #: ebbtide.AdamW's state, which has no one address.
        self.is_sliced = is_sliced
        self.is_let_go = False
        #: Its `.data` was taken, through which a write leaves no trace.
        self.may_have_changed = False
        #: Keeps it on the device for good.
        self.last_hold: object = None
        contents.block = weakref.ref(self)

    def range(self, offset_bytes: int = 0) -> tuple["_native.Handle", int, int]:
        return self.handle, offset_bytes, TO_THE_END

    def notify(self, kind: int) -> None:
        _native.device_notify((self.scheduler.handle, 0, None), kind, self.handle)

    def follow(self, tensor: torch.Tensor) -> None:
        key, block = id(tensor), weakref.ref(self)
        self.contents.tensors[key] = weakref.ref(tensor, lambda _: _unfollow(block(), key))
        _followed.add(self)

    def is_followed_by(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self.contents.tensors

    def unfollow(self, tensor: torch.Tensor) -> None:
        _unfollow(self, id(tensor))

    def set_free(self) -> None:
        """Leave the memory, which is present, to its tensors, which are ordinary ones again."""
        for tensor in self.contents.followers():
            set_class(tensor, plain_type(tensor))
        self.contents.tensors.clear()
        self.contents.unregister()
        _followed.discard(self)


def _unfollow(block: Block | None, key: int) -> None:
    if block is not None:
        block.contents.tensors.pop(key, None)
        if not block.contents.tensors:
            _followed.discard(block)


class Loan:
    """One of the scheduler's holds. It lasts until no view that was taken meanwhile is left."""

    def __init__(self, handle: object, blocks: Sequence[Block]) -> None:
        self.handle = handle
        self.blocks = blocks
        self._versions: list[tuple[torch.Tensor, int, Block]] = []

    def watch(self, tensor: torch.Tensor, block: Block) -> None:
        """Though it is held for reading, the model may write to it."""
        self._versions.append((tensor, torch_private.version(tensor), block))

    def is_in_use(self) -> bool:
        return any(block.contents.has_strays() for block in self.blocks)

    def end(self) -> None:
        with torch_private.no_torch_function():
            for tensor, version, block in self._versions:
                block.may_have_changed |= torch_private.version(tensor) != version
        for block in self.blocks:
            if block.contents.was_resized():
                block.last_hold = self.handle
                block.set_free()
            elif block.may_have_changed:
                block.may_have_changed = False
                block.notify(_CHANGED)
        self.handle = None


class Scheduler:
    """A session's device scheduler. It outlives the session for what did not fit on the device."""

    def __init__(self, device: torch.device, *options: Any) -> None:
        self.device = device
        self._vendor = vendor = vendors.current()
        self.handle = _native.device_open(
            vendor.driver, device.index or 0, Callbacks(device), vendor.queues_on_host, *options
        )
        self.is_open = True
        #: It stays so after closing, if the device cannot hold everything.
        self.is_paging = True
        #: Those that are announced, and not yet made.
        self.updates: weakref.WeakSet[object] = weakref.WeakSet()
        self._settling = threading.Lock()
        self._loans: list[Loan] = []
        self._pins: dict[Block, Loan] = {}
        self._activations: collections.deque[weakref.ref[Block]] = collections.deque()

    def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        with Uninterrupted() as interrupts:  # a callback cannot be undone halfway
            stream = self._vendor.stream(self.device)
            return function((self.handle, stream, interrupts.heed), *arguments)

    def adopt(self, contents: Contents, role: int, key: int, *, is_fixed: bool = False) -> Block:
        arguments = (contents, contents.address, contents.size_bytes, is_fixed, role, key)
        handle = self.call(_native.device_adopt, *arguments)
        block = Block(self, handle, contents, role, key, is_fixed=is_fixed)
        if role == ACTIVATION:
            self._activations.append(weakref.ref(block))
        return block

    def acquire(self, blocks: Sequence[Block], key: int, write: bool) -> Loan:
        self.settle()
        ranges = [block.range() for block in blocks]
        return Loan(self.call(_native.hold, key, ranges, write), blocks)

    def end_later(self, loan: Loan) -> None:
        """At the first point at which it is not in use."""
        self._loans.append(loan)

    def pin(self, blocks: Sequence[Block]) -> None:
        """Keep these until `unpin`, for a use that cannot be seen to end."""
        if new := [block for block in blocks if block not in self._pins]:
            self._pins.update(dict.fromkeys(new, self.acquire(new, new[0].key + 3, True)))

    def is_pinned(self, block: Block) -> bool:
        return block in self._pins or block.last_hold is not None

    def unpin(self) -> None:
        pins, self._pins = self._pins, {}
        self._loans += dict.fromkeys(pins.values())

    def settle(self, *, thoroughly: bool = False) -> None:
        """Tell the scheduler what PyTorch has finished with. Each point begins with this."""
        if not self._settling.acquire(blocking=False):
            return
        try:
            for loan in [loan for loan in self._loans if not loan.is_in_use()]:
                self._loans.remove(loan)
                loan.end()
            waiting = len(self._activations)
            for _ in range(waiting if thoroughly else min(waiting, _ACTIVATIONS_PER_POINT)):
                self._look_at_activation()
        finally:
            self._settling.release()

    def _look_at_activation(self) -> None:
        reference = self._activations.popleft()
        block = reference()
        if block is None or block.contents.was_resized():
            return
        if block.contents.has_strays():
            self._activations.append(reference)
        else:
            block.is_let_go = True
            block.notify(_LET_GO)

    def live_blocks(self) -> list[Block]:
        return [block for block in list(_followed) if block.scheduler is self]

    def close(self) -> None:
        self.unpin()
        self.settle(thoroughly=True)
        self.is_open = False
        try:
            self.call(_native.device_close)
        finally:
            self.is_paging = self.call(_native.device_is_paging)
            if not self.is_paging:
                self._loans.clear()
                for block in self.live_blocks():
                    if block.contents.address:
                        block.set_free()


# A forked child has no usable driver, and at the exit the callbacks may have gone already.
os.register_at_fork(after_in_child=_native.abandon_devices)
atexit.register(_native.abandon_devices)
