"""An expert's activation runs again in backward, on the product that forward has kept."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base import torch_private
from ._handoff import Activation
from ._stages import forward_func

_PROBE_COUNT = 1 << 13


def swiglu(product: Tensor) -> Tensor:
    """The commonest activation, whose derivative `differentiated` has by hand."""
    gate, up = product.chunk(2, dim=1)
    return torch.nn.functional.silu(gate).mul_(up)


def differentiated(
    activation: Activation, product: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Its output, and what turns that one's gradient into the product's, overwriting it."""
    if activation is swiglu:
        gate, up = product.chunk(2, dim=1)
        opened = torch.nn.functional.silu(gate)
        return opened * up, functools.partial(_swiglu_backward, product, opened)
    output, product = forward_func(activation, product.detach())
    return output, functools.partial(_by_autograd, output, product)


def _by_autograd(output: Tensor, product: Any, gradient: Tensor) -> Any:
    output.backward(gradient)  # which also serves the activation's own parameters
    return product.grad


def _swiglu_backward(product: Tensor, opened: Tensor, gradient: Tensor) -> Tensor:
    grad_product = torch.empty_like(product)
    (gate, up), (grad_gate, grad_up) = product.chunk(2, dim=1), grad_product.chunk(2, dim=1)
    torch.mul(gradient, opened, out=grad_up)
    torch.ops.aten.silu_backward(gradient.mul_(up), gate, grad_input=grad_gate)
    return grad_product


def repeatable(activation: Activation, width: int, like: Tensor) -> Activation:
    """The activation in a form that leaves its input alone. Raises ValueError if it is random."""
    if activation is swiglu:
        return activation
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
