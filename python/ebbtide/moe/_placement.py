"""Which rank should hold which expert."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .. import _native
from ._checks import check_shape


@dataclasses.dataclass(frozen=True)
class Seating:
    """Which expert sits where. All ranks of the group have the same."""

    group: ProcessGroup
    experts: tuple[tuple[int, ...], ...]
    """By rank, in the order of that rank's weights."""

    @property
    def own(self) -> tuple[int, ...]:
        return self.experts[self.group.rank()]

    def with_experts(self, experts: Iterable[Iterable[int]]) -> Self:
        return dataclasses.replace(self, experts=tuple(map(tuple, experts)))

    def __deepcopy__(self, _: object) -> Self:
        return self  # it never changes, and a process group cannot be copied


def place_experts(loads: Tensor | Sequence[float], num_ranks: int) -> list[int]:
    """The rank of each expert: heaviest first, each to the least loaded rank with a free slot.

    Every rank gets the same number of experts. Ties go to the lowest index.
    """
    values = torch.as_tensor(loads, dtype=torch.float64, device="cpu").contiguous()
    if values.ndim != 1:
        raise ValueError(f"loads must have 1 dimension, not the shape {tuple(values.shape)}")
    if num_ranks < 1:
        raise ValueError(f"num_ranks must be positive, not {num_ranks}")
    ranks = torch.empty_like(values, dtype=torch.int64)
    _native.moe_place_experts(values.data_ptr(), len(values), num_ranks, ranks.data_ptr())
    return ranks.tolist()


class ExpertPlacer:
    """Follows a moving average of the experts' load, and places them anew at intervals."""

    def __init__(
        self, num_experts: int, num_ranks: int, *, decay: float = 0.9, interval: int = 50
    ) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and less than 1, not {decay}")
        if interval < 1:
            raise ValueError(f"interval must be positive, not {interval}")
        self._num_ranks, self.decay, self.interval = num_ranks, decay, interval
        self.loads = torch.zeros(num_experts, dtype=torch.float64, device="cpu")
        self.steps = 0
        place_experts(self.loads, num_ranks)  # refuses a bad pair now, not after an interval

    def step(self, counts: Tensor) -> list[int] | None:
        """Take one step's tokens per expert. Every `interval` steps, return each expert's rank."""
        check_shape("counts", counts, self.loads.shape)
        self.loads = self.decay * self.loads + (1 - self.decay) * counts.detach().to(self.loads)
        self.steps += 1
        return None if self.steps % self.interval else place_experts(self.loads, self._num_ranks)
