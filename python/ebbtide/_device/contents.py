"""Device memory, as the scheduler asks for it and gives it back."""

import weakref
from contextlib import nullcontext
from typing import Any, cast

import torch

from .. import _native
from .._base import torch_private
from .._base.tensors import Layout
from .._base.torch_private import (
    forbid_address,
    has_storage,
    implementation,
    storage_id,
)
from .._pager import guard, paging
from . import caching, vendors
from .kernels import Kernels
from .vendors import storage_at

_ABSENT = (
    "Ebbtide has moved this tensor off the device, and this access goes around PyTorch's Python "
    "interface. Take the tensor anew from its model inside `with session.fetch(...)`, or use "
    "state_dict()."
)

_by_storage = cast("weakref.WeakValueDictionary[int, Contents]", paging.wandering)


def contents_of(tensor: torch.Tensor) -> "Contents | None":
    return _by_storage.get(storage_id(tensor)) if has_storage(tensor) else None


class Contents:
    """The bytes of a block, and the tensors that follow them from one storage to the next.

    While the bytes are away, those tensors are on a storage that raises when it is read. So is, for
    good, any other tensor that is left on the old one.
    """

    def __init__(self, storage: torch.UntypedStorage, *, is_present: bool) -> None:
        self.storage, self._id = storage, implementation(storage)
        self.size_bytes = storage.nbytes()
        self.address = storage.data_ptr() if is_present else 0
        self.tensors: dict[int, weakref.ref[torch.Tensor]] = {}
        self.block: weakref.ref[Any] | None = None  # to its `Block`
        #: For a gradient, which fills the storage.
        self.dtype = torch.uint8
        self.norm: torch.Tensor | None = None
        self._is_withheld = False
        _by_storage[self._id] = self

    def followers(self) -> list[torch.Tensor]:
        alive = (reference() for reference in list(self.tensors.values()))
        return [t for t in alive if t is not None and storage_id(t) == self._id]

    def has_strays(self) -> bool:
        """Whether tensors use it that would not follow."""
        return torch_private.storage_use_count(self._id) > 1 + len(self.followers())

    def was_resized(self) -> bool:
        """By its user, so that the scheduler's address is wrong."""
        storage = self.storage
        if not self.address or self._is_withheld:
            return False
        return (storage.nbytes(), storage.data_ptr()) != (self.size_bytes, self.address)

    def discard(self, offset_bytes: int, size_bytes: int) -> None:
        if block := self.block and self.block():
            block.scheduler.call(_native.discard, (block.handle, offset_bytes, size_bytes))

    def is_damaged(self) -> bool:
        block = self.block and self.block()
        return bool(block and block.scheduler.call(_native.is_damaged, block.range()))

    def withhold_address(self, withheld: bool) -> None:
        """For a guard. While the bytes are away, their storage raises anyway."""
        self._is_withheld = withheld
        if self.address:
            guard.withhold_address(self._id, withheld)

    def arrive(self, storage: torch.UntypedStorage) -> None:
        self._move_to(storage)
        self.address = storage.data_ptr()
        if self._is_withheld:
            self.withhold_address(True)

    def leave(self) -> None:
        old = self.storage
        if self._is_withheld:
            guard.withhold_address(implementation(old), False)
        self._move_to(storage_at(0, old.device, self.size_bytes))
        self.address = 0
        self.forbid()
        if self.tensors:  # an activation's bytes are final, so whoever has them may keep them
            old.resize_(0)  # now, whoever may still refer to it
            forbid_address(implementation(old), _ABSENT)

    def forbid(self) -> None:
        forbid_address(self._id, _ABSENT)

    def unregister(self) -> None:
        if _by_storage.get(self._id) is self:
            del _by_storage[self._id]

    def _move_to(self, storage: torch.UntypedStorage) -> None:
        if followers := self.followers():
            inferring = torch.is_inference_mode_enabled()
            with (
                torch_private.no_torch_function(),
                torch.inference_mode(False) if inferring else nullcontext(),
                torch_private.no_torch_dispatch(),
                torch_private.no_functorch(),
            ):
                for tensor in followers:
                    torch_private.DATA.__set__(tensor, Layout.of(tensor).on(storage))
        self.unregister()
        self.storage, self._id = storage, implementation(storage)
        _by_storage[self._id] = self


def absent(layout: Layout, device: torch.device) -> tuple[torch.Tensor, Contents]:
    """A dense tensor whose bytes are not on the device."""
    contents = Contents(storage_at(0, device, layout.size_bytes), is_present=False)
    with torch.inference_mode(False):
        tensor = layout.on(contents.storage)
    contents.forbid()
    return tensor, contents


class Callbacks(Kernels):
    """ebb_device_callbacks, on PyTorch's allocator and kernels."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._vendor = vendors.current()
        #: What is on its way, and slices of optimizer state.
        self._obtained: dict[int, torch.UntypedStorage] = {}

    def obtain(self, owner: Contents | None, size_bytes: int) -> tuple[int]:
        storage = vendors.allocate(size_bytes, self._device)
        if storage is None:
            return (0,)
        self._obtained[storage.data_ptr()] = storage
        return (storage.data_ptr(),)

    def arrive(self, owner: Contents, address: int) -> None:
        owner.arrive(self._obtained[address])
        del self._obtained[address]

    def give_back(self, owner: Contents | None, address: int) -> None:
        if self._obtained.pop(address, None) is None and owner is not None:
            owner.leave()

    def usage(self) -> tuple[int, ...]:
        return self._vendor.usage(self._device)

    def submit(self) -> None:
        self._vendor.submit(self._device)

    def reserve(self, size_bytes: int, limit_bytes: int) -> tuple[bool]:
        return (caching.reserve(size_bytes, limit_bytes, self._device),)
