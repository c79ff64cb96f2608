"""Starts a script on the mock GPU. A script may `import rig` to read its counters and set it up."""

import contextlib
import ctypes
import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

DRY = os.environ.get("RIG_DRY", "0") != "0"

_COUNTERS = (
    *("kernels", "kernel_seconds", "host_waits", "host_wait_seconds", "events", "driver_calls"),
    *("pins", "unpins", "pinned_bytes", "device_allocations", "device_frees"),
    *("to_host_bytes", "to_device_bytes"),
)
# The other settings are 0 as usual.
_USUAL = {"DEVICE_MIB": 80 << 10, "LINK_GBPS": 50, "HIDE_RAM": 1, "SPEED": 1}

_mock = ctypes.CDLL("libcuda.so.1")
_mock.rig_counter.restype = _mock.rig_set.restype = ctypes.c_double
_mock.rig_set.argtypes = (ctypes.c_char_p, ctypes.c_double, ctypes.c_double)


def counters() -> dict[str, float]:
    return {name: _mock.rig_counter(name.encode()) for name in _COUNTERS}


def _set(name: str, value: float) -> float:
    return _mock.rig_set(f"RIG_{name}".encode(), value, _USUAL.get(name, 0))


@contextlib.contextmanager
def settings(**values: float) -> Iterator[None]:
    """Named as the environment variables are, without `RIG_`."""
    before = {name: _set(name, value) for name, value in values.items()}
    try:
        yield
    finally:
        for name, value in before.items():
            _set(name, value)


def main() -> None:
    os.environ["DISABLE_ADDMM_CUDA_LT"] = "1"  # the mock has no cuBLASLt, and no cuDNN
    os.environ["TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC"] = "0"  # nor NVML
    import torch

    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    if not DRY:
        ctypes.CDLL(os.environ["RIG_OPERATORS"]).rig_redirect_operators()
    del sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")
