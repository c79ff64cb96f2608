"""Large CPU results reuse the pages of earlier ones: faulting in new pages costs more than the
kernels do. Under a session its pool does this instead, within the budget."""

import sys
import threading

import torch

from .._base import torch_private
from .._pager import paging

_SMALLEST_BYTES = 1 << 20
_LIMIT_BYTES = 1 << 30
_LIMIT_COUNT = 8

# Least recently used first. Storages that are in use count toward the limits too, so that no more
# than the limits can ever lie idle.
_storages: list[torch.UntypedStorage] = []
_lock = threading.Lock()


def empty_cache() -> None:
    """Give back the memory that is kept for the results of later calls."""
    with _lock:
        _storages.clear()


def empty(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised CPU matrix."""
    size_bytes = rows * columns * dtype.itemsize
    # A thread that finds the cache busy does without, and so does a child forked at that moment.
    if size_bytes >= _SMALLEST_BYTES and _lock.acquire(blocking=False):
        try:
            if paging.pager:
                _storages.clear()
            elif size_bytes <= _LIMIT_BYTES:
                result = torch.empty(0, dtype=dtype, device="cpu")
                return result.set_(_take(size_bytes), 0, (rows, columns), (columns, 1))
        finally:
            _lock.release()
    return torch.empty(rows, columns, dtype=dtype, device="cpu")


def _take(size_bytes: int) -> torch.UntypedStorage:
    for index in reversed(range(len(_storages))):
        if size_bytes <= _storages[index].nbytes() <= size_bytes * 5 // 4 and _is_idle(index):
            _storages.append(_storages.pop(index))
            return _storages[-1]
    # Rounded up, because the number of rows changes a little from call to call.
    step = 1 << (size_bytes.bit_length() - 5)
    size_bytes += -size_bytes % step
    while _storages and (
        len(_storages) >= _LIMIT_COUNT
        or sum(storage.nbytes() for storage in _storages) + size_bytes > _LIMIT_BYTES
    ):
        del _storages[0]
    _storages.append(torch.UntypedStorage(size_bytes, device="cpu"))
    return _storages[-1]


def _holders(storages: list[torch.UntypedStorage], index: int) -> tuple[int, int]:
    """References from tensors, and from Python, where a storage has only one object."""
    return torch_private.storage_use_count(
        torch_private.implementation(storages[index])
    ), sys.getrefcount(storages[index])


_NO_HOLDERS = _holders([torch.UntypedStorage(0, device="cpu")], 0)


def _is_idle(index: int) -> bool:
    # Another process may still be reading a shared storage. One that NumPy has seen cannot be
    # resized any more, which its next owner may want.
    storage_is_fresh = not _storages[index].is_shared() and _storages[index].resizable()
    return storage_is_fresh and _holders(_storages, index) == _NO_HOLDERS
