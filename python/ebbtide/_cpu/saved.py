"""Storages on the CPU that autograd has saved."""

import weakref

import torch

from .. import _native
from .._base import torch_private
from .._base.tensors import RAM, Layout, byte_range, storage_address, storage_of


class HostStored:
    """A saved storage. Its bytes are a block, or PyTorch's until `copy_if_unused`."""

    __slots__ = ("__weakref__", "address", "handle", "layer", "offload", "size_bytes", "storage")

    def __init__(self, tensor: torch.Tensor, *, offload: bool, layer: int) -> None:
        storage = tensor.untyped_storage()
        self.address, self.size_bytes = storage.data_ptr(), storage.nbytes()
        self.offload, self.layer = offload, layer
        self.handle = _native.save(RAM, byte_range(tensor), offload, layer)
        self.storage = storage if self.handle is None else None

    def copy_if_unused(self) -> None:
        """Never sooner: some operators fill a tensor after they have saved it."""
        if (
            self.storage is None
            or torch_private.storage_use_count(torch_private.implementation(self.storage)) > 1
        ):
            return
        copy = storage_of(_native.make(self.size_bytes, self.storage.data_ptr()))
        self.address = copy.data_ptr()
        self.handle = _native.save(
            RAM, (self.address, 0, self.size_bytes), self.offload, self.layer
        )
        self.storage = None if self.handle else copy

    def fetch(self, layout: Layout) -> torch.Tensor:
        if self.storage is not None:
            return layout.on(self.storage)
        hold = _native.restore(RAM, self.handle, (self.address, 0, self.size_bytes))
        return layout.on(storage_of(hold))


class Copier:
    """Where the allocator cannot be hooked: copies saved storages into the pool."""

    def __init__(self) -> None:
        self._waiting: weakref.WeakValueDictionary[int, HostStored] = weakref.WeakValueDictionary()

    def store(self, tensor: torch.Tensor, *, offload: bool, layer: int) -> HostStored:
        for address, waiting in list(self._waiting.items()):
            waiting.copy_if_unused()
            if waiting.storage is None:
                del self._waiting[address]
        stored = self._waiting.get(storage_address(tensor))
        if stored is None:
            stored = HostStored(tensor, offload=offload, layer=layer)
            if stored.storage is not None:
                self._waiting[stored.address] = stored
        return stored
