"""Where a tensor's local part lies in the whole. Only a DTensor has less than all of itself."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from .._base import torch_private
from .._base.ranks import is_dtensor, local


@dataclass(frozen=True)
class Box:
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @staticmethod
    def whole(shape: tuple[int, ...]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def __and__(self, other: "Box") -> "Box":
        start = tuple(map(max, self.start, other.start))
        stop = map(min, self._stop(), other._stop())
        return Box(start, tuple(max(b - a, 0) for a, b in zip(start, stop, strict=True)))

    def within(self, outer: "Box") -> "Box":
        """The same box, counted from the corner of `outer`."""
        return Box(tuple(a - b for a, b in zip(self.start, outer.start, strict=True)), self.shape)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        for dim, (start, length) in enumerate(zip(self.start, self.shape, strict=True)):
            tensor = tensor if length == tensor.shape[dim] else tensor.narrow(dim, start, length)
        return tensor

    def _stop(self) -> list[int]:
        return [a + n for a, n in zip(self.start, self.shape, strict=True)]


def check_placements(tensor: Any, name: str) -> None:
    from torch.distributed.tensor import Replicate, Shard

    if any(type(placement) not in (Replicate, Shard) for placement in tensor.placements):
        raise TypeError(f"a checkpoint cannot hold '{name}', a DTensor of {tensor.placements}")


def local_box(tensor: Any) -> Box:
    if not is_dtensor(tensor):
        return Box.whole(tensor.shape)
    return Box(torch_private.shard_start(tensor), tuple(local(tensor).shape))
