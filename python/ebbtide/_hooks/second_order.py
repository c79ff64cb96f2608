"""Pages the parts of gradients that a graph made with `create_graph=True` leaves waiting.

That graph uses weights and activations a second time. Autograd runs all of it first, and keeps what
it gives each of them in a buffer of its own, until the first graph gives the rest.
"""

from typing import Any

import torch

from .._base import torch_private
from .._base.compiled import untraced
from .._pager.memory import Memory


class WaitingGradients:
    """Of one backward pass."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        #: It names them, in the same way in every step.
        self._count = 0
        self._hooked: set[int] = set()

    def page_those_of_this_node(self) -> None:
        node = torch_private.current_node()
        if node is None or (number := torch_private.node_number(node)) in self._hooked:
            return

        def after_node(gradients: tuple[Any, ...], _: object) -> tuple[Any, ...]:
            handle.remove()
            self._hooked.discard(number)
            return tuple(map(self._page, gradients))

        self._hooked.add(number)
        handle = node.register_hook(untraced(after_node))

    def _page(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if not self._memory.is_movable(gradient) or gradient.requires_grad:
            return gradient
        alias = gradient.data  # a view's base would not follow
        self._count += 1
        self._memory.gradient_ready(alias, 8 * self._count)
        return alias
