"""Keeps a session's saved-tensor hooks from changing what PyTorch does.

They are default hooks, since only those see every operator, and before it runs. PyTorch treats such
hooks as the user's in three places, and each is met here.
"""

import functools
import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from .._base import torch_private
from .._base.patches import replaced
from .._base.tensors import place_of
from .._pager import paging
from .saved import SavedTensor

_Unpacked = list[tuple[SavedTensor, torch.Tensor]]


class _Asking(threading.local):
    #: Collects while a Function asks for its saved tensors.
    unpacked: _Unpacked | None = None


_asking = _Asking()


def may_push() -> bool:
    """Hooks that are there already, such as a checkpoint's, have the say."""
    return (
        torch.is_grad_enabled()
        and torch_private.saving_hooks_are_allowed()
        and torch_private.top_saving_hooks(False) is None
    )


def push_beneath_all(pack: Any, unpack: Any) -> None:
    """As if these had been pushed first."""
    others = []
    while top := torch_private.top_saving_hooks(True):
        others.append(top)
        torch_private.pop_saving_hooks()
    for hooks in [(pack, unpack), *reversed(others)]:
        torch_private.push_saving_hooks(*hooks)


def mark_as_ours(pack: Any) -> None:
    vars(pack).update(torch_private.INTERNAL_HOOK_MARKS, _ebbtide_own=True)


def let_transforms_pass(undo: ExitStack) -> None:
    """`torch.func.grad` switches hooks off, and refuses to if there are any. Ours may go."""

    def forbid(stock: Any, message: str, fail_if_non_empty: bool = True) -> None:
        top = torch_private.top_saving_hooks(True)
        stock(message, fail_if_non_empty and not (top and hasattr(top[0], "_ebbtide_own")))

    undo.enter_context(replaced(*torch_private.FORBID_SAVING_HOOKS, forbid))


@functools.cache
def give_functions_their_tensors() -> None:
    """Autograd wraps what a hook unpacks in a new object. For good: graphs outlive sessions."""
    BackwardCFunction.saved_tensors = property(_saved_tensors)  # type: ignore[assignment]


def note_unpacked(saved: SavedTensor, tensor: torch.Tensor) -> None:
    if _asking.unpacked is not None:
        _asking.unpacked.append((saved, tensor))


@torch_private.disable_dynamo
def _saved_tensors(context: Any) -> tuple[Any, ...]:
    unpacked: _Unpacked = []
    outer = _asking.unpacked
    try:
        _asking.unpacked = unpacked
        tensors: tuple[Any, ...] = torch_private.function_saved_tensors(context)
    finally:
        _asking.unpacked = outer
    if not unpacked:
        return tensors
    # Other hooks may have supplied some of the tensors, and have unpacked others to do so.
    by_data: dict[object, list[SavedTensor]] = {}
    for saved, tensor in reversed(unpacked):
        by_data.setdefault(_data_of(tensor), []).append(saved)
    given = [
        found.pop().as_saved(tensor) if (found := by_data.get(_data_of(tensor))) else tensor
        for tensor in tensors
    ]
    if paging.pager:  # what was unpacked is what keeps the bytes in memory
        replaced = (old for old, new in zip(tensors, given, strict=True) if old is not new)
        paging.pager.backward.keep_for_this_node(list(replaced))
    return tuple(given)


def _data_of(tensor: torch.Tensor | None) -> object:
    with torch_private.no_torch_function():
        if tensor is None or tensor.is_nested:
            return tensor is None
        if not torch_private.has_storage(tensor):
            return tensor.layout, tensor.shape
        return place_of(tensor)
