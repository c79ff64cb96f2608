"""A saved tensor that is dropped, and made again from its recipe."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..._base import torch_private
from ..._base.tensors import Layout, flat
from ..._pager import paging
from ..._pager.memory import Stored
from .recipes import Recipe

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _settings() -> tuple[int, bool]:
    """On a CPU they decide which elements a vector kernel gets, and so the last bit."""
    return torch.get_num_threads(), torch_private.uses_mkldnn()


@contextmanager
def _as_in_forward(settings: tuple[int, bool]) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch_private.use_mkldnn, torch_private.uses_mkldnn())
        torch.set_num_threads(settings[0])
        torch_private.use_mkldnn(settings[1])
        yield


def run_unseen(recipe: Recipe) -> torch.Tensor:
    """The recipe's tensors are in memory. Neither autograd, autocast nor any mode takes part."""
    with torch.no_grad(), torch_private.no_autocast(), torch_private.no_torch_dispatch():
        return recipe.run()


class Remade:
    """A `Stored`. It keeps the storage until nobody else can write to that or to its sources."""

    __slots__ = ("_layout", "_recipe", "_settings", "_sources", "handle", "instead", "storage")

    def __init__(self, tensor: torch.Tensor, recipe: Recipe) -> None:
        self._recipe, self._sources, self._layout = recipe, recipe.sources(), Layout.of(tensor)
        self._settings = _settings()
        self.storage: torch.UntypedStorage | None = tensor.untyped_storage()
        #: Where it has been stored after all.
        self.instead: Stored | None = None
        self.handle = None

    def is_final(self) -> bool:
        assert self.storage is not None
        is_alone = torch_private.storage_use_count(torch_private.implementation(self.storage)) == 1
        return is_alone and all(source.is_out_of_reach() for source in self._sources)

    def as_tensor(self) -> torch.Tensor:
        assert self.storage is not None
        return self._layout.on(self.storage)

    def comes_out_the_same(self) -> bool:
        """A write through `.data`, or by a kernel of the user's, leaves no other trace."""
        both = flat(self.as_tensor()), flat(self._make())
        word_bytes = 8 if both[0].nbytes % 8 == 0 else both[0].itemsize
        first, second = (each.view(_WORDS[word_bytes]) for each in both)
        return not (first != second).any()

    def give_up(self, instead: Stored | None) -> None:
        self.instead, self.storage = instead, None if instead else self.storage
        del self._recipe, self._sources

    def fetch(self, layout: Layout) -> torch.Tensor:
        if self.instead:
            return self.instead.fetch(layout)
        storage = self.storage
        if storage is None:
            storage = self._make().untyped_storage()
            if torch_private.in_backward():
                paging.note_recomputed(storage.nbytes())
                if not torch_private.keeps_graph():  # it goes with the last node that has saved it
                    self.storage = storage
        return layout.on(storage)

    def _make(self) -> torch.Tensor:
        recipe, layout = self._recipe.with_tensors(), self._layout
        paging.make_room(recipe.scratch_bytes(layout) + layout.size_bytes)
        if self._settings == _settings():
            made = run_unseen(recipe)
        else:
            with _as_in_forward(self._settings):
                made = run_unseen(recipe)
        if Layout.of(made) == layout and made.untyped_storage().nbytes() == layout.size_bytes:
            return made
        return made.new_empty_strided(layout.shape, layout.strides).copy_(made)
