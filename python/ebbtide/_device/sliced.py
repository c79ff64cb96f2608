"""ebbtide.AdamW's state under a session, which is on the device only slice by slice."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from .. import _native
from .._base.tensors import Layout
from . import vendors
from .blocks import Block
from .contents import Contents

_PIECE_BYTES = 8 << 20


def _copy_whole(block: Block, storage: torch.UntypedStorage, *, write: bool) -> None:
    whole = Layout(torch.uint8, (storage.nbytes(),), (1,)).on(storage)
    staging = torch.empty(min(_PIECE_BYTES, len(whole)), dtype=torch.uint8, device="cpu")
    for offset in range(0, len(whole), _PIECE_BYTES):
        there = whole[offset : offset + _PIECE_BYTES]
        here = staging[: len(there)]
        if write:
            here.copy_(there)
        block.scheduler.call(
            _native.device_copy, block.handle, offset, len(here), here.data_ptr(), write
        )
        if not write:
            there.copy_(here)


def _allocate(contents: Contents) -> torch.UntypedStorage | None:
    return vendors.allocate(contents.size_bytes, contents.storage.device)


@contextmanager
def assembled(block: Block, *, write: bool) -> Iterator[None]:
    """Has the whole array on the device for a while. It is slow, and serves any operator."""
    contents = block.contents
    block.scheduler.call(_native.device_make_room, contents.size_bytes)
    storage = _allocate(contents)
    if storage is None:
        raise torch.OutOfMemoryError(
            f"no room on the device for {contents.size_bytes} bytes of optimizer state"
        )
    _copy_whole(block, storage, write=False)
    contents.arrive(storage)
    try:
        yield
        if write:
            _copy_whole(block, storage, write=True)
    finally:
        contents.leave()


def bring_back(blocks: Sequence[Block]) -> None:
    """Make ordinary tensors of all, or of none if they do not all fit."""
    storages = []
    for block in blocks:
        if (storage := _allocate(block.contents)) is None:
            return
        storages.append(storage)
    for block, storage in zip(blocks, storages, strict=True):
        _copy_whole(block, storage, write=False)
    for block, storage in zip(blocks, storages, strict=True):
        block.contents.arrive(storage)
        block.set_free()
