"""Pages what is kept for backward by others than autograd.

These are the user's own saved-tensor hooks, selective checkpointing, and the inputs that a
checkpoint gets by keyword. Each is given a stand-in to keep, which becomes the tensor again.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.graph import saved_tensors_hooks

from .._base import torch_private
from .._base.compiled import untraced
from .._base.layers import home_of
from .._base.patches import replaced
from .saved import SavedTensor

# These hooks keep nothing, or page it themselves.
_LEFT_ALONE = ("ebbtide.", "torch.utils.checkpoint")


@dataclass(slots=True)
class _StandIn:
    saved: SavedTensor
    requires_grad: bool


@dataclass(slots=True)
class _CacheEntry:
    """`stock` checks the version, on an alias that has no bytes."""

    stock: Any
    restore: Callable[[], object]

    def get_val(self, *arguments: object) -> object:
        self.stock.get_val(*arguments)
        with torch_private.sharing_versions():
            return self.restore()


class Keepers:
    """`store` gives None for a tensor that is not to be paged."""

    def __init__(
        self,
        store: Callable[[torch.Tensor], SavedTensor | None],
        fetch: Callable[[SavedTensor], torch.Tensor],
        undo: ExitStack,
    ) -> None:
        self._store, self._fetch = store, fetch
        for owner, name, replacement in (
            (saved_tensors_hooks, "__enter__", self._enter_hooks),
            (torch.utils.checkpoint, torch_private.CHECKPOINT_CACHE_ENTRY, self._cache_entry),
            (torch.utils.checkpoint, torch_private.CHECKPOINT_FRAME, self._frame),
        ):
            undo.enter_context(replaced(owner, name, replacement))

    def _put_away(self, value: Any) -> Any:
        """Not inside lists or other objects: their owner may still change them."""
        if type(value) is tuple:
            return tuple(map(self._put_away, value))
        saved = self._store(value) if isinstance(value, torch.Tensor) else None
        return value if saved is None else _StandIn(saved, value.requires_grad)

    def _bring_back(self, value: Any, holding: list[torch.Tensor]) -> Any:
        if type(value) is tuple:
            return tuple(self._bring_back(item, holding) for item in value)
        if type(value) is not _StandIn:
            return value
        holding.append(fetched := self._fetch(value.saved))
        tensor = value.saved.as_saved(fetched)
        return tensor.requires_grad_() if value.requires_grad and tensor is fetched else tensor

    def _enter_hooks(self, stock: Any, hooks: saved_tensors_hooks) -> Any:
        pack, unpack = hooks.pack_hook, hooks.unpack_hook
        is_compiled = torch.compiler.is_compiling() or isinstance(pack, torch.nn.Module)
        if is_compiled or home_of(pack).startswith(_LEFT_ALONE):
            return stock(hooks)
        return torch_private.push_saving_hooks(
            untraced(lambda tensor: self._put_away(pack(tensor))),
            untraced(lambda packed: unpack(self._bring_back(packed, []))),
        )

    def _cache_entry(self, stock: Any, value: object, *arguments: Any, **options: Any) -> object:
        with torch_private.sharing_versions():
            stand_in = value if arguments or options else self._put_away(value)
        if type(stand_in) is not _StandIn:
            return stock(value, *arguments, **options)
        restore = functools.partial(self._fetch, stand_in.saved)
        return _CacheEntry(stock(stand_in.saved.versioned), restore)

    def _frame(self, stock: Any, recompute: Any, *arguments: Any, **options: Any) -> object:
        """`recompute` ends in `fn(*args, **kwargs)`, and only `args` go through the hooks."""
        cells = dict(zip(recompute.__code__.co_freevars, recompute.__closure__ or (), strict=True))
        if torch.is_grad_enabled() and {"fn", "kwargs"} <= cells.keys():
            function, first, keywords = cells["fn"].cell_contents, (), cells["kwargs"].cell_contents
            if type(function) is functools.partial:
                first, keywords = function.args, function.keywords | keywords
                function = function.func
            kept = self._put_away((first, tuple(keywords.items())))
            cells["fn"].cell_contents = functools.partial(self._call_again, function, kept)
            cells["kwargs"].cell_contents = {}
        return stock(recompute, *arguments, **options)

    def _call_again(self, function: Any, kept: Any, *args: object) -> object:
        holding: list[torch.Tensor] = []
        with torch_private.no_torch_dispatch():  # a checkpoint's mode would count our aliases
            first, keywords = self._bring_back(kept, holding)
        return function(*first, *args, **dict(keywords))
