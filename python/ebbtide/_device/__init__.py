"""Training on a CUDA device: PyTorch's side of the device runtime in src/memory/device."""

from .tier import DeviceMemory
from .update import DEVICE_UPDATER

__all__ = ["DEVICE_UPDATER", "DeviceMemory"]
