"""All that is asked of `torch.cuda`. Tests put a fake in its place, and run everything else."""

from typing import Any, cast

import torch

from .._errors import Error

_C: Any = torch._C


class Cuda:
    #: The driver's file. None is the system's, which PyTorch has loaded too.
    driver: str | None = None

    def current_device(self) -> torch.device:
        if not torch.cuda.is_available():
            raise Error(f"PyTorch {torch.__version__} cannot use CUDA on this machine")
        return torch.device("cuda", torch.cuda.current_device())

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda

    def stream(self, device: torch.device) -> int:
        """This thread's current one. In backward that is the stream of the forward operator."""
        return int(_C._cuda_getCurrentRawStream(device.index))

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def usage(self, device: torch.device) -> tuple[int, int, int, int]:
        """What is allocated now and the most since the last call, and the same of the reserve."""
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        if allocated["peak"] > allocated["current"] or reserved["peak"] > reserved["current"]:
            torch.cuda.reset_peak_memory_stats(device)
        return allocated["current"], allocated["peak"], reserved["current"], reserved["peak"]

    def allocate(self, size_bytes: int, device: torch.device) -> torch.UntypedStorage | None:
        """In the order of the current stream. None if there is no room."""
        try:
            return torch.UntypedStorage(size_bytes, device=device)
        except torch.OutOfMemoryError:
            return None

    def free(self, storage: torch.UntypedStorage) -> None:
        """Now, whoever may still refer to the storage."""
        storage.resize_(0)

    def storage_at(
        self, address: int, size_bytes: int, device: torch.device
    ) -> torch.UntypedStorage:
        """One that owns nothing: for device memory, mapped host memory, or the address 0."""
        construct = _C._construct_storage_from_data_pointer
        return cast(torch.UntypedStorage, construct(address, device, size_bytes))

    def synchronize(self, device: torch.device) -> None:
        torch.cuda.synchronize(device)


backend = Cuda()
