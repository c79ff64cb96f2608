"""The settings and the cache of PyTorch's allocator."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .._base import torch_private
from . import vendors

#: It maps memory in such pages, for all but tensors under 1 MiB.
_PAGE_BYTES = 20 << 20
_EXPANDABLE = "expandable_segments"


def _is_native() -> bool:
    return bool(vendors.current().module.get_allocator_backend() == "native")


def page_bytes() -> int:
    """0 for an allocator whose cache cannot be kept within a limit."""
    return _PAGE_BYTES if _is_native() else 0


def _configure(*settings: str) -> None:
    torch_private.configure_allocator(",".join(filter(None, settings)))


@contextmanager
def expandable_segments() -> Iterator[None]:
    """Free pages can then go back to the driver, whatever lies beside them. The user's own choice
    stands."""
    vendor = vendors.current()
    may_be_set = vendor.uses_expandable_segments and _is_native()
    found = torch_private.allocator_snapshot()["allocator_settings"] if may_be_set else {}
    before = found.get("PYTORCH_CUDA_ALLOC_CONF", "").strip(", ")
    if found.get(_EXPANDABLE, True) or _EXPANDABLE in before:
        yield
        return
    # A setting that is left out may fall back to its default, or may stay as it is.
    _configure(before, f"{_EXPANDABLE}:True")
    vendor.module.empty_cache()  # or long-lived tensors would settle in its fixed segments
    try:
        yield
    finally:
        _configure(before, f"{_EXPANDABLE}:False")
        _configure(before)
        vendor.module.empty_cache()  # what is cached in expandable segments serves nothing now


@functools.cache
def _whole_bytes(index: int) -> int:
    return int(vendors.current().module.get_device_properties(index).total_memory)


def reserve(size_bytes: int, limit_bytes: int, device: torch.device) -> bool:
    """See ebb_device_callbacks. At a limit the allocator gives back its cache before it fails."""
    vendor = vendors.current()
    if size_bytes == 0:
        vendor.module.empty_cache()
        return int(vendor.module.memory_reserved(device)) <= limit_bytes
    index = device.index
    # Rounded up, or the user's limit could lose a byte each time that it is put back.
    fraction = min(math.nextafter(vendor.calls.memory_fraction(index), 2), 1.0)
    try:
        vendor.calls.set_memory_fraction(min(fraction, limit_bytes / _whole_bytes(index)), index)
        return vendors.allocate(size_bytes, device) is not None
    finally:
        vendor.calls.set_memory_fraction(fraction, index)
