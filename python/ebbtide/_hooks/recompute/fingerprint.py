"""Tells whether two runs made the same bits, without keeping them or waiting for a device."""

import functools

import torch

from ..._base import torch_private
from ..._base.errors import Error
from ..._base.tensors import flat, is_dense

# A prime, so that rows of a usual width do not line up, and moving one changes the sums.
_SUM_COUNT = 1021
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Fingerprint:
    """Sums of the tensors' bits. Those of integers are exact, in whatever order they are added."""

    def __init__(self) -> None:
        self._sums: dict[torch.device, torch.Tensor] = {}

    def add(self, tensor: torch.Tensor, *, only_start: bool = False) -> None:
        if not tensor.numel() or tensor.is_meta or (only_start and not is_dense(tensor)):
            return
        elements = flat(tensor if is_dense(tensor) else tensor.detach().contiguous())
        words = elements[: _SUM_COUNT if only_start else None].view(
            _INTEGERS[min(tensor.itemsize, 4)]
        )
        rows, rest = divmod(len(words), _SUM_COUNT)
        # In the words' own type, which wraps around: a wider one would need a copy.
        sums = words[: len(words) - rest].view(rows, _SUM_COUNT).sum(0, dtype=words.dtype)
        sums[:rest] += words[len(words) - rest :]
        earlier = self._sums.get(sums.device)
        self._sums[sums.device] = sums.long() if earlier is None else sums.add(earlier, alpha=3)

    def check(self, first: "Fingerprint", complaint: str) -> None:
        """Raises Error if they differ: on a device only once backward has queued all its work."""
        for device, sums in self._sums.items():
            check = functools.partial(_check, (sums != first._sums[device]).any(), complaint)
            if _can_wait_for(device) or not torch_private.in_backward():
                check()
            else:
                torch_private.after_backward(check)


def _can_wait_for(device: torch.device) -> bool:
    return device.type == "cpu"


def _check(differs: torch.Tensor, complaint: str) -> None:
    if differs:
        raise Error(complaint)
