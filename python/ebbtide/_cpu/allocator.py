"""Makes the page pool serve PyTorch's large CPU allocations."""

import contextlib
import enum
import functools

import torch

from .. import _native
from .._base.errors import Error

_PROBE_BYTES = 1 << 20


class _Hook(enum.IntEnum):
    """`ebb_hook_kind`."""

    HEAP = 0
    C10 = 1
    SCRATCH = 2


@functools.cache
def hook_failure() -> str | None:
    """Install the hook, once and for good. Returns why it does not work, or None."""
    with contextlib.suppress(Error):  # then only the margin covers the math libraries
        _native.hook("libtorch_cpu.so", _Hook.SCRATCH)
    # The first also serves other libraries' calls of c10::alloc_cpu. The second is for a PyTorch
    # with an allocator of its own inside, as on AArch64.
    return _try_hook(_Hook.HEAP) and _try_hook(_Hook.C10)


def _try_hook(kind: _Hook) -> str | None:
    try:
        _native.hook("libc10.so", kind)
    except Error as error:
        return str(error)
    calls = _native.hook_call_count()
    torch.empty(_PROBE_BYTES, dtype=torch.uint8, device="cpu")
    if _native.hook_call_count() == calls:
        return "this PyTorch allocates through neither posix_memalign nor c10::alloc_cpu"
    return None
