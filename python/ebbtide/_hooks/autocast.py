"""Autocast keeps its low-precision copy of every weight until its block ends. Those must move too.

Switching that cache off would change the gradient of a weight that is used twice.
"""

import functools
from contextlib import ExitStack
from typing import Any

import torch

from .._base import torch_private
from .._base.tensors import Role, base_or_itself
from .._pager.memory import Memory


def is_caching() -> bool:
    return torch_private.is_autocasting() and torch.is_autocast_cache_enabled()


def declare_if_cast(memory: Memory, tensor: torch.Tensor) -> None:
    """Page a copy of a weight as the weight is paged."""
    node: Any = base_or_itself(tensor).grad_fn
    if node is not None and node.name() == "ToCopyBackward0" and memory.is_movable(tensor):
        weight = getattr(node.next_functions[0][0], "variable", None)
        if isinstance(weight, torch.nn.Parameter):
            memory.declare(tensor, Role.PARAMETER, id(weight) + 1)


def watch_casts(memory: Memory, undo: ExitStack) -> None:
    """See the copies that a module is about to make. Close `undo` when it is done."""
    if not torch.is_grad_enabled():
        torch.set_autocast_cache_enabled(False)  # with no gradient, it changes no result
        undo.callback(torch.set_autocast_cache_enabled, True)
        return
    hooks = torch_private.top_saving_hooks(False)
    if hooks is None or not torch_private.saving_hooks_are_allowed():
        return
    pack, unpack = hooks

    @functools.wraps(pack)  # so that others see whose hook it is
    def declare_and_pack(tensor: torch.Tensor) -> object:
        declare_if_cast(memory, tensor)
        return pack(tensor)

    # On top of ours or of a checkpoint's, whichever has the say.
    torch_private.push_saving_hooks(declare_and_pack, unpack)
    undo.callback(torch_private.pop_saving_hooks)
