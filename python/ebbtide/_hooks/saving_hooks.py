"""Keeps a session's saved-tensor hooks from changing what PyTorch does.

They are default hooks, since only those see every operator, and before it runs. PyTorch treats such
hooks as the user's in three places, and each is met here.
"""

import functools
import threading
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch._compile import _disable_dynamo
from torch.autograd.function import BackwardCFunction

from .._base.tensors import Layout, storage_id
from .._pager import paging
from .saved import SavedTensor

_autograd: Any = torch._C._autograd
_FUNCTION: Any = torch._C._FunctionBase

_Unpacked = list[tuple[SavedTensor, torch.Tensor]]


class _Asking(threading.local):
    #: Collects while a Function asks for its saved tensors.
    unpacked: _Unpacked | None = None


_asking = _Asking()


def may_push() -> bool:
    """Hooks that are there already, such as a checkpoint's, have the say."""
    return (
        torch.is_grad_enabled()
        and _autograd._saved_tensors_hooks_is_enabled()
        and _autograd._top_saved_tensors_default_hooks(False) is None
    )


def mark_as_ours(pack: Any) -> None:
    """Selective checkpointing refuses a user's hooks around it, and looks past those marked so."""
    pack._checkpoint_internal, pack._user_hooks, pack._ebbtide_own = True, None, True


def let_transforms_pass(undo: ExitStack) -> None:
    """`torch.func.grad` switches hooks off, and refuses to if there are any. Ours may go."""
    disable = _autograd._saved_tensors_hooks_disable

    def _saved_tensors_hooks_disable(message: str, fail_if_non_empty: bool = True) -> None:
        top = _autograd._top_saved_tensors_default_hooks(True)
        disable(message, fail_if_non_empty and not (top and hasattr(top[0], "_ebbtide_own")))

    name = _saved_tensors_hooks_disable.__name__
    undo.enter_context(mock.patch.object(_autograd, name, _saved_tensors_hooks_disable))


@functools.cache
def give_functions_their_tensors() -> None:
    """Autograd wraps what a hook unpacks in a new object. For good: graphs outlive sessions."""
    BackwardCFunction.saved_tensors = property(_saved_tensors)  # type: ignore[assignment]


def note_unpacked(saved: SavedTensor, tensor: torch.Tensor) -> None:
    if _asking.unpacked is not None:
        _asking.unpacked.append((saved, tensor))


@_disable_dynamo
def _saved_tensors(context: Any) -> tuple[Any, ...]:
    unpacked: _Unpacked = []
    outer = _asking.unpacked
    try:
        _asking.unpacked = unpacked
        tensors: tuple[Any, ...] = _FUNCTION.saved_tensors.__get__(context)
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
    if paging.tracker:  # what was unpacked is what keeps the bytes in memory
        replaced = (old for old, new in zip(tensors, given, strict=True) if old is not new)
        paging.tracker.backward.keep_for_this_node(list(replaced))
    return tuple(given)


def _data_of(tensor: torch.Tensor | None) -> object:
    with torch._C.DisableTorchFunction():
        if tensor is None or tensor.is_nested:
            return tensor is None
        if not torch._C._has_storage(tensor):
            return tensor.layout, tensor.shape
        return storage_id(tensor), Layout.of(tensor)
