"""The weights of a group of experts."""

import torch
from torch import Tensor, nn

from .._pager import paging
from ._checks import check_shape
from ._staged_mlp import StagedCall


def _randomise(matrix: Tensor) -> Tensor:
    """As nn.Linear does."""
    bound = len(matrix) ** -0.5
    return nn.init.uniform_(matrix, -bound, bound)


class Experts(nn.Module):
    """Expert e computes `activation(x @ weight1[e]) @ weight2[e]`; `MoELayer` runs it.

    `weight1[e]` is H x F, or H x 2F if gated, with the gate's columns first. `weight2[e]` is F x H.
    Each matrix is a parameter of its own, so that it and its gradient can be paged alone.
    """

    _ebbtide_pages_itself = True

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        ffn_hidden_size: int,
        *,
        gated: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(num_experts, hidden_size, ffn_hidden_size) < 1:
            raise ValueError(
                "num_experts, hidden_size and ffn_hidden_size must be positive, not "
                f"{num_experts}, {hidden_size} and {ffn_hidden_size}"
            )

        self._num_experts = num_experts
        self.weight1, self.weight2 = nn.ParameterList(), nn.ParameterList()
        shapes = (
            (hidden_size, ffn_hidden_size * (2 if gated else 1)),
            (ffn_hidden_size, hidden_size),
        )
        for expert in range(num_experts):
            for matrices, shape in zip((self.weight1, self.weight2), shapes, strict=True):
                matrix = _randomise(torch.empty(shape, device=device, dtype=dtype))
                if self._seat_of(expert) is not None:
                    matrices.append(nn.Parameter(matrix))

    def _seat_of(self, expert: int) -> int | None:
        """Its place in the lists, if this process holds it."""
        return expert

    def forward(self, call: StagedCall) -> None:
        for first, second in zip(self.weight1, self.weight2, strict=True):
            call.run_expert(first, second)

    def reset_parameters(self) -> None:
        for expert in range(self._num_experts):
            seat = self._seat_of(expert)
            for matrices in self.weight1, self.weight2:
                matrix = torch.empty_like(matrices[0]) if seat is None else matrices[seat]
                with paging.resident(matrix, write=True):
                    _randomise(matrix)

    def grouped(self) -> tuple[Tensor, Tensor]:
        """Copies of all the weights, as [experts, H, F1] and [experts, F2, H]."""
        with torch.no_grad():
            return torch.stack(list(self.weight1)), torch.stack(list(self.weight2))

    def load_grouped(self, weight1: Tensor, weight2: Tensor) -> None:
        """Copy in weights of the shapes that `grouped` gives, one expert at a time."""
        check_shape("weight1", weight1, (len(self.weight1), *self.weight1[0].shape))
        check_shape("weight2", weight2, (len(self.weight2), *self.weight2[0].shape))
        for matrices, grouped in (self.weight1, weight1), (self.weight2, weight2):
            for matrix, source in zip(matrices, grouped.detach(), strict=True):
                with torch.no_grad(), paging.resident(matrix, write=True):
                    matrix.copy_(source)

    def extra_repr(self) -> str:
        first, second = tuple(self.weight1[0].shape), tuple(self.weight2[0].shape)
        return f"{len(self.weight1)} x {first} and {second}"

    def __repr__(self) -> str:
        # Without a line for each of hundreds of matrices.
        return f"{type(self).__name__}({self.extra_repr()})"
