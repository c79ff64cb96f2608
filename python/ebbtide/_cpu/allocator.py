"""Makes the page pool serve PyTorch's large CPU allocations."""

import contextlib
import functools

import torch

from .. import _native
from .._base.errors import Error

_PROBE_BYTES = 1 << 20


@functools.cache
def hook_failure() -> str | None:
    """Install the hook, once and for good. Returns why it does not work, or None."""
    with contextlib.suppress(Error):  # then only the margin covers the math libraries
        _native.hook("libtorch_cpu.so", True)
    try:
        _native.hook("libc10.so", False)
    except Error as error:
        return str(error)
    calls = _native.hook_call_count()
    torch.empty(_PROBE_BYTES, dtype=torch.uint8, device="cpu")
    if _native.hook_call_count() == calls:
        return "this PyTorch does not allocate through posix_memalign"
    return None
