"""An expert's activation runs again in backward, on the product that forward has kept."""

import functools

import torch
from torch import Tensor

from .._base import torch_private
from ._handoff import Activation

_PROBE_COUNT = 1 << 13


def repeatable(activation: Activation, width: int, like: Tensor) -> Activation:
    """The activation in a form that leaves its input alone. Raises ValueError if it is random."""
    rows = -(-_PROBE_COUNT // width)
    # An inference tensor would not count its changes.
    with torch.inference_mode(False), torch.no_grad():
        probe = torch.linspace(-4, 4, rows * width, device=like.device).to(like.dtype)
        first, second = (probe.view(rows, width).clone() for _ in range(2))
        results = activation(first), activation(second)
        if not torch.allclose(*results, rtol=0, atol=0, equal_nan=True):
            raise ValueError(
                f"the activation {activation!r} is random, so backward could not run it again"
            )
    return functools.partial(_on_a_copy, activation) if torch_private.version(first) else activation


def _on_a_copy(activation: Activation, product: Tensor) -> Tensor:
    return activation(product.clone())
