"""The calls of `torch.cuda` that need a word of explanation."""

import torch

from .._base import torch_private
from .._base.errors import Error

#: For `_native`: the system's driver, which PyTorch has loaded too.
SYSTEM_DRIVER = None


def current_device() -> torch.device:
    if not torch.cuda.is_available():
        raise Error(f"PyTorch {torch.__version__} cannot use CUDA on this machine")
    return torch.device("cuda", torch.cuda.current_device())


def stream(device: torch.device) -> int:
    """This thread's current one. In backward that is the stream of the forward operator."""
    return int(torch_private.raw_stream(device.index))


def usage(device: torch.device) -> tuple[int, ...]:
    """ebb_device_usage"""
    stats = torch_private.memory_stats(device.index)
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    if allocated["peak"] > allocated["current"] or reserved["peak"] > reserved["current"]:
        torch_private.reset_memory_peaks(device.index)
    now = allocated["current"], allocated["peak"], reserved["current"], reserved["peak"]
    return *now, reserved["freed"]


def allocate(size_bytes: int, device: torch.device) -> torch.UntypedStorage | None:
    """In the order of the current stream. None if there is no room."""
    try:
        return torch.UntypedStorage(size_bytes, device=device)
    except torch.OutOfMemoryError:
        return None
