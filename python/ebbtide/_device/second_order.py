"""Pages the parts of gradients that a graph made with `create_graph=True` leaves waiting.

That graph uses each weight a second time. Autograd runs all of it first, and keeps what it gives
each weight in a buffer of its own, until the first graph gives the rest.
"""

from typing import Any

import torch

from .._base import torch_private
from .._base.compiled import untraced
from .._base.tensors import Role
from .._pager.memory import Memory
from .blocks import block_of


def page_gradient_of(unpacked: torch.Tensor, memory: Memory) -> None:
    """If the running node has unpacked a weight, let the gradient that it makes for it leave."""
    block, node = block_of(unpacked), torch_private.current_node()
    if block is None or block.role != Role.PARAMETER or node is None:
        return
    shape, key = unpacked.shape, id(block)

    def page(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if not memory.is_movable(gradient) or gradient.shape != shape or gradient.requires_grad:
            return gradient
        alias = gradient.data  # a view's base would not follow
        memory.gradient_ready(alias, key)
        return alias

    def after_node(gradients: tuple[Any, ...], _: object) -> tuple[Any, ...]:
        handle.remove()
        return tuple(map(page, gradients))

    handle = node.register_hook(untraced(after_node))
