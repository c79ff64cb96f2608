"""Reads from a backward graph, before it runs, when each weight's gradient will be complete."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from .._base import torch_private


class Graph(NamedTuple):
    #: By the id of each leaf, the node that accumulates its gradient.
    accumulators: dict[int, Any]
    #: The leaves that some operator only adds. If that ends a checkpoint, their gradients are
    #: complete before the checkpoint has used them again.
    added: set[int]
    #: Whether a node runs a backward pass of its own, which may reach any leaf.
    is_reentrant: bool


def read(roots: Iterable[Any]) -> Graph:
    """The roots are tensors or gradient edges."""
    accumulators, added, is_reentrant = {}, set(), False
    stack = [(node, False) for node in map(_node_of, roots) if node is not None]
    seen = set()
    while stack:
        node, is_added = stack.pop()
        if isinstance(node, torch_private.ACCUMULATOR):
            accumulators[id(node.variable)] = node
            if is_added:
                added.add(id(node.variable))
        elif node not in seen:
            seen.add(node)
            saves, reenters = _habits(type(node))  # type: ignore[arg-type]
            is_reentrant |= reenters
            edges = node.next_functions
            is_added = not saves and (is_added or len(edges) > 1)
            stack += [(following, is_added) for following, _ in edges if following is not None]
    return Graph(accumulators, added, is_reentrant)


def _node_of(root: Any) -> Any:
    return root.grad_fn if isinstance(root, torch.Tensor) else root.node


@functools.lru_cache(maxsize=1024)
def _habits(kind: type) -> tuple[bool, bool]:
    """Whether such a node saves tensors, and whether it calls something named `backward`."""
    function = getattr(kind, torch_private.FUNCTION_OF_NODE, None)
    code = function and getattr(inspect.unwrap(function.backward), "__code__", None)
    saves = any(name.startswith(torch_private.SAVED_PREFIX) for name in dir(kind))
    return saves, code is not None and "backward" in code.co_names
