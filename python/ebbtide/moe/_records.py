"""Expert records: one expert's two matrices as one flat buffer, for moving it between ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._base.tensors import base_or_itself
from .._pager import paging
from ._checks import check_shape

Matrices = Tensor | Sequence[Tensor] | nn.ParameterList


def expert_record_size(
    hidden_size: int, ffn_hidden_size: int, *, gated: bool = True, tensor_parallel_size: int = 1
) -> int:
    """The number of elements in one expert's record on one tensor-parallel rank."""
    if min(hidden_size, ffn_hidden_size, tensor_parallel_size) < 1:
        raise ValueError("hidden_size, ffn_hidden_size and tensor_parallel_size must be positive")
    if ffn_hidden_size % tensor_parallel_size:
        raise ValueError(
            f"tensor_parallel_size ({tensor_parallel_size}) must divide "
            f"ffn_hidden_size ({ffn_hidden_size})"
        )
    return hidden_size * (ffn_hidden_size // tensor_parallel_size) * (3 if gated else 2)


class ExpertRecords:
    """Packs and unpacks experts. A record is the first matrix and then the second, row-major.

    `weight1` and `weight2` are grouped tensors, [experts, H, F1] and [experts, F2, H], or lists of
    matrices such as those of `Experts`. Optimizer state of those shapes works too.
    """

    def __init__(self, weight1: Matrices, weight2: Matrices) -> None:
        if not 0 < len(weight1) == len(weight2):
            raise ValueError(f"weight1 has {len(weight1)} experts and weight2 has {len(weight2)}")
        first, second = weight1[0], weight2[0]
        if first.ndim != 2 or second.ndim != 2 or first.shape[0] != second.shape[1]:
            raise ValueError(
                "an expert's matrices must be [H, F1] and [F2, H], not "
                f"{list(first.shape)} and {list(second.shape)}"
            )
        if first.dtype != second.dtype:
            raise TypeError(f"weight1 is {first.dtype} but weight2 is {second.dtype}")
        self._groups = weight1, weight2

    @property
    def size(self) -> int:
        """Elements in one record."""
        return sum(matrix.numel() for matrix in self._matrices(0))

    @property
    def dtype(self) -> torch.dtype:
        return self._matrices(0)[0].dtype

    def pack(self, expert: int, *, out: Tensor | None = None) -> Tensor:
        """Copy an expert into a flat buffer."""
        matrices = self._matrices(expert)
        record = matrices[0].new_empty(self.size) if out is None else out
        parts = self._split("out", record, matrices)
        with paging.resident(*matrices):
            for part, matrix in zip(parts, matrices, strict=True):
                part.copy_(matrix)
        return record

    def unpack(self, expert: int, record: Tensor) -> None:
        """Overwrite an expert in place, and zero its gradient, which belonged to another."""
        matrices = self._matrices(expert)
        parts = self._split("record", record, matrices)
        with paging.resident(*matrices, write=True):
            for part, matrix in zip(parts, matrices, strict=True):
                matrix.copy_(part)
        for gradient in self._gradients(expert):
            paging.zero(gradient)

    def _matrices(self, expert: int) -> list[Tensor]:
        if not 0 <= expert < len(self._groups[0]):
            raise ValueError(f"expert {expert} is out of the range 0..{len(self._groups[0]) - 1}")
        return [group[expert].detach() for group in self._groups]

    def _split(self, name: str, record: Tensor, matrices: list[Tensor]) -> list[Tensor]:
        check_shape(name, record, (self.size,))
        if record.dtype != self.dtype:
            raise TypeError(f"{name} must be {self.dtype}, not {record.dtype}")
        parts = record.detach().split([matrix.numel() for matrix in matrices])
        return [part.view(matrix.shape) for part, matrix in zip(parts, matrices, strict=True)]

    def _gradients(self, expert: int) -> list[Tensor]:
        gradients = []
        for group in self._groups:
            is_grouped = isinstance(group, Tensor)
            tensor = group if isinstance(group, Tensor) else group[expert]
            # Megatron stores grouped weights flat, so a group may be a view of the parameter.
            owner = tensor if tensor.is_leaf else base_or_itself(tensor)
            if owner.grad is not None:
                gradient = owner.grad if owner is tensor else _same_view(owner, tensor)
                gradients.append(gradient[expert] if is_grouped else gradient)
        return gradients


def _same_view(parameter: Tensor, view: Tensor) -> Tensor:
    """The part of the parameter's gradient that belongs to a view of the parameter."""
    gradient = parameter.grad
    if gradient is None or gradient.stride() != parameter.stride():
        raise ValueError("the weights are a view of a parameter whose gradient has another layout")
    offset = gradient.storage_offset() + view.storage_offset() - parameter.storage_offset()
    return gradient.as_strided(view.shape, view.stride(), offset)
