"""All that depends on who made the device: a class for each vendor, and the choice among them."""

import functools
import os
import sys
from typing import Any, NamedTuple

import torch

from .. import _native
from .._base import torch_private
from .._base.errors import Error


class DeviceFacts(NamedTuple):
    name: str
    #: 0 if the driver tells only of the current device.
    memory_bytes: int
    #: 12040 is 12.4, and 0 is unknown.
    driver_version: int


class Vendor:
    """What PyTorch's device modules have in common."""

    #: For messages: what a user needs, to train with this vendor.
    hardware: str
    software: str
    #: ebb_driver_name
    back_end: str
    library: str | None = None

    device_type = "cuda"
    oldest_torch = "2.11"
    #: PyTorch then hands its operators to the driver later, from a thread of its own.
    queues_on_host = False
    #: Whether any operator, and not only a kernel's arithmetic, may use mapped RAM.
    copies_mapped_memory = True
    #: Whether a session turns them on.
    uses_expandable_segments = False

    @property
    def driver(self) -> tuple[str, str | None]:
        return self.back_end, self.library

    @property
    def module(self) -> Any:
        """`torch.cuda`, or its counterpart."""
        return torch.get_device_module(self.device_type)

    @functools.cached_property
    def calls(self) -> torch_private.DeviceCalls:
        return torch_private.cuda_calls()

    def devices(self) -> list[DeviceFacts]:
        """Comes before any other use of the driver, and raises if that cannot serve."""
        return [DeviceFacts(*facts) for facts in _native.list_devices(self.driver)]

    def current_device(self) -> torch.device:
        if not self.module.is_available():
            raise Error(f"PyTorch {torch.__version__} cannot use {self.back_end} on this machine")
        return torch.device(self.device_type, self.module.current_device())

    def has(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda

    def is_in_plain_format(self, tensor: torch.Tensor) -> bool:
        """Whether its shape and strides tell where each element is. For one that is not paged."""
        return True

    def stream(self, device: torch.device) -> int:
        """This thread's current one. In backward that is the stream of the forward operator."""
        return int(self.calls.raw_stream(device.index))

    def submit(self, device: torch.device) -> None:
        """Asking for the stream empties the host's queue, though only the current device's."""
        with self.module.device(device.index):
            self.stream(device)

    def usage(self, device: torch.device) -> tuple[int, ...]:
        """ebb_device_usage"""
        stats = self.calls.memory_stats(device.index)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        if allocated["peak"] > allocated["current"] or reserved["peak"] > reserved["current"]:
            self.calls.reset_memory_peaks(device.index)
        now = allocated["current"], allocated["peak"], reserved["current"], reserved["peak"]
        return *now, reserved["freed"]


class Nvidia(Vendor):
    hardware, software = "an NVIDIA GPU", "a CUDA build of PyTorch"
    back_end = "CUDA"
    uses_expandable_segments = True


class Amd(Vendor):
    """A ROCm build of PyTorch calls its devices "cuda"."""

    hardware, software = "an AMD GPU", "a ROCm build of PyTorch"
    # This library of PyTorch's leads to the copy of HIP that PyTorch uses, which may be its own.
    back_end, library = "HIP", "libc10_hip.so"


class Ascend(Vendor):
    hardware, software = "an Ascend NPU", "torch_npu"
    back_end = "ACL"
    device_type = "npu"
    oldest_torch = "2.14"
    queues_on_host = True
    copies_mapped_memory = False

    #: NCHW, ND and NCDHW. The others are tiled or padded, and only the storage knows that.
    PLAIN_FORMATS = (0, 2, 30)
    #: Each keeps work on the host where `submit` may not reach it.
    REFUSED_SETTINGS = ("PER_STREAM_QUEUE", "TORCH_NPU_LAZY_FUSION")

    @functools.cached_property
    def calls(self) -> torch_private.DeviceCalls:
        return torch_private.npu_calls()

    def devices(self) -> list[DeviceFacts]:
        for name in self.REFUSED_SETTINGS:
            if os.environ.get(name, "").lower() not in ("", "0", "false"):
                raise Error(f"unset {name}, with which a copy could overtake an operator")
        self.module.set_device(self.current_device())  # torch_npu may have put off its context
        return super().devices()

    def has(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.device_type

    def is_in_plain_format(self, tensor: torch.Tensor) -> bool:
        with torch_private.no_torch_dispatch():
            return sys.modules["torch_npu"].get_npu_format(tensor) in self.PLAIN_FORMATS

    def stream(self, device: torch.device) -> int:
        if stream := super().stream(device):
            return stream
        raise Error("torch_npu could not hand its queued operators to the device")


ALL = NVIDIA, AMD, ASCEND = Nvidia(), Amd(), Ascend()


def current() -> Vendor:
    """The one that this PyTorch is for. It is not kept, since torch_npu may be imported late."""
    if torch.version.hip:
        return AMD
    return ASCEND if "torch_npu" in sys.modules else NVIDIA


def is_on_device(tensor: torch.Tensor) -> bool:
    return current().has(tensor)


def allocate(size_bytes: int, device: torch.device) -> torch.UntypedStorage | None:
    """In the order of the current stream. None if there is no room."""
    try:
        return torch.UntypedStorage(size_bytes, device=device)
    except torch.OutOfMemoryError:
        return None


def storage_at(address: int, device: torch.device, size_bytes: int) -> torch.UntypedStorage:
    """It owns nothing: for device memory, mapped host memory, or the address 0."""
    return current().calls.storage_at(address, device, size_bytes)
