"""Keeps a session's saved-tensor hooks from changing what PyTorch does.

They are default hooks, since only those see every operator, and before it runs. PyTorch treats such
hooks as the user's in three places, and each is met here.
"""

import functools
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch._compile import _disable_dynamo
from torch.autograd.function import BackwardCFunction

from . import _paging
from ._saved import SavedTensor

_autograd: Any = torch._C._autograd
_FUNCTION: Any = torch._C._FunctionBase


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
    torch._dynamo.eval_frame.skip_code(_saved_tensors.__code__)
    BackwardCFunction.saved_tensors = property(_saved_tensors)  # type: ignore[assignment]


def _saved_tensors(context: Any) -> tuple[Any, ...]:
    packed = [raw and raw.data for raw in context._raw_saved_tensors]
    tensors: tuple[Any, ...] = _FUNCTION.saved_tensors.__get__(context)
    if SavedTensor not in map(type, packed):
        return tensors
    return _as_saved(packed, tensors)


@_disable_dynamo
def _as_saved(packed: list[object], tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    given = [
        saved.as_saved(tensor) if type(saved) is SavedTensor else tensor
        for saved, tensor in zip(packed, tensors, strict=True)
    ]
    if _paging.tracker:  # what was unpacked is what keeps the bytes in memory
        replaced = (old for old, new in zip(tensors, given, strict=True) if old is not new)
        _paging.tracker.backward.keep_for_this_node(list(replaced))
    return tuple(given)
