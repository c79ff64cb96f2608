"""Checks on the tensors that users pass."""

import torch
from torch import Tensor

from .._base.tensors import DTYPE_CODES


def check_matrix(name: str, matrix: Tensor) -> None:
    if not isinstance(matrix, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(matrix).__name__}")
    if matrix.dtype not in DTYPE_CODES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, not {matrix.dtype}")
    if matrix.ndim != 2:
        raise ValueError(f"{name} must have 2 dimensions, not the shape {tuple(matrix.shape)}")


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {tuple(shape)}, not {tuple(tensor.shape)}")


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not on {tensor.device}")


def check_range(name: str, indices: Tensor, limit: int) -> None:
    """On an accelerator a bad index would end the whole context, so this is worth its wait."""
    if ((indices < 0) | (indices >= limit)).any():
        raise ValueError(f"{name} has a value out of the range 0..{limit - 1}")


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
