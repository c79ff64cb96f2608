"""What autograd keeps in place of a tensor that it saves for backward.

With no hooks, autograd keeps an operator's input itself, and so sees its attributes and whatever
`.data` it has been given since. Of an output it keeps only the data. Both are imitated here.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from .._base import torch_private
from .._base.tensors import Layout, plain_type
from .._pager.memory import Memory, Stored

_NOTHING = torch.empty(0, device="cpu")
# Beyond so many, the oldest are followed only weakly, so that each look stays short.
_MOST_HELD = 64
#: An attribute of a compiled node whose backward takes stand-ins: its inputs that are weights.
STEPPED_NODE = "_ebbtide_weights"


def unseen_by_modes(tensor: torch.Tensor) -> AbstractContextManager[object]:
    """For operators that only make aliases of it, which a checkpoint's mode would count."""
    is_own = plain_type(tensor) in (torch.Tensor, nn.Parameter)
    return torch_private.no_torch_dispatch() if is_own else nullcontext()


class Original:
    """An input, followed weakly once nobody else holds it: only then can its storage leave."""

    __slots__ = ("_memory", "_place", "_reference", "attributes", "held", "kind", "last_data")

    def __init__(self, tensor: torch.Tensor, memory: Memory | None) -> None:
        """`memory` is the one that has stored its data, if any."""
        self.held: torch.Tensor | None = tensor
        self.kind, self.attributes = plain_type(tensor), tensor.__dict__
        self.last_data: torch.Tensor | None = None
        self._memory, self._place = memory, memory and _place(tensor, memory)
        self._reference: weakref.ref[torch.Tensor] | None = None

    def alive(self) -> torch.Tensor | None:
        return self._reference() if self._reference else self.held

    def unstored_data(self) -> torch.Tensor | None:
        """Its present data, unless that is what was stored."""
        tensor = self.alive()
        if tensor is None:
            return self.last_data
        if self._memory and _place(tensor, self._memory) == self._place:
            return None
        with unseen_by_modes(tensor):
            return tensor.detach()

    def let_go(self) -> None:
        if self.held is not None:
            with torch_private.no_torch_function():
                self.last_data = self.unstored_data()
            self._reference, self.held = weakref.ref(self.held), None


def _place(tensor: torch.Tensor, memory: Memory) -> object:
    return memory.storage_key(tensor) or torch_private.storage_id(tensor), Layout.of(tensor)


class Originals:
    """Holds a pass's inputs until nobody else does, to see the last `.data` of each."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._held: dict[int, list[Original]] = {}

    def follow(self, tensor: torch.Tensor, *, is_stored: bool) -> Original:
        original = Original(tensor, self._memory if is_stored else None)
        if not isinstance(tensor, nn.Parameter):  # which its model holds anyway
            self._held.setdefault(id(tensor), []).append(original)
        return original

    def let_go(self, *, of_all: bool = False) -> None:
        excess = len(self._held) if of_all else len(self._held) - _MOST_HELD
        for age, (key, originals) in enumerate(list(self._held.items())):
            # The one reference more is the argument.
            if age < excess or sys.getrefcount(originals[0].held) <= len(originals) + 1:
                for original in self._held.pop(key):
                    original.let_go()


def check_version(tensor: torch.Tensor, expected: int, shape: Sequence[int]) -> None:
    """Saved-tensor hooks switch autograd's own check off."""
    if (version := torch_private.version(tensor)) != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: a tensor of shape {list(shape)} is at version {version}; "
            f"expected version {expected} instead"
        )


def _is_output(tensor: torch.Tensor) -> bool:
    """Whether it was made by the very operator that is saving it. This misses the output of a
    Function that has called another, so what it calls an input must not be held for good."""
    node: Any = tensor.grad_fn
    return (
        node is not None and torch_private.node_number(node) + 1 >= torch_private.next_node_number()
    )


class SavedTensor:
    """One saved tensor: kept as it is, or as a view of a `Stored`."""

    __slots__ = (
        "_alias",
        "_is_itself",
        "_layout",
        "_original",
        "_stored",
        "_version",
        "device",
        "is_for_graph",
        "is_leaf",
        "is_second_order",
    )

    def __init__(self, tensor: torch.Tensor, stored: Stored | None, originals: Originals) -> None:
        self.is_leaf, self.device = tensor.is_leaf, tensor.device
        self._is_itself = stored is None and self.is_leaf
        self._version, self._stored = torch_private.version(tensor), stored
        self._original: Original | None = None
        #: Saved by a node's backward, under `create_graph`.
        self.is_second_order = False
        #: Saved by a compiled graph that runs in steps.
        self.is_for_graph = False
        if self._is_itself:
            self._alias = tensor
            return
        with unseen_by_modes(tensor):
            # It shares the version counter, and unlike an output makes no cycle with its node.
            self._alias = tensor.detach()
        if stored is not None:
            self._layout = Layout.of(tensor)
            self._alias.data = _NOTHING
        if not _is_output(tensor):
            self._original = originals.follow(tensor, is_stored=stored is not None)

    @property
    def handle(self) -> object:
        return self._stored and self._stored.handle

    @property
    def versioned(self) -> torch.Tensor:
        """It has the tensor's version, and need not have its bytes."""
        return self._alias

    def kept_leaf(self) -> torch.Tensor | None:
        return self._alias if self._is_itself else None

    def stand_in(self, *, checked: bool) -> torch.Tensor:
        """Has the layout of what is stored, and no elements. See `saved_behind`."""
        dtype, shape, strides, _ = self._layout
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        vars(tensor.untyped_storage())["_ebbtide_saved"] = self, checked  # autograd keeps only this
        return tensor

    def pass_to_autograd(self) -> None:
        """What its graph has done to the tensor so far is no change that backward must refuse."""
        self.is_for_graph, self._version = True, torch_private.version(self._alias)

    def is_out_of_reach(self) -> bool:
        """Whether the program has let go of the tensor that was saved."""
        return self._original is not None and self._original.alive() is None

    def unpack(
        self, fetch: Callable[[torch.Tensor], torch.Tensor], *, checked: bool = True
    ) -> torch.Tensor:
        """`fetch` gives an alias, in memory, of data that has replaced what was stored."""
        if checked:
            shape = self._alias.shape if self._stored is None else self._layout.shape
            check_version(self._alias, self._version, shape)
        present = self._original.unstored_data() if self._original else None
        if self._stored is None:
            return self._alias if present is None else present
        with unseen_by_modes(self._alias):
            tensor = self._alias.detach()
            tensor.data = self._stored.fetch(self._layout) if present is None else fetch(present)
        return tensor

    def as_saved(self, unpacked: torch.Tensor) -> torch.Tensor:
        """The Python object that autograd would have given back with no hooks."""
        if self._original is None:
            return self._alias if self._is_itself else unpacked
        if (alive := self._original.alive()) is not None:
            return alive
        if type(unpacked) is torch.Tensor:
            unpacked.__class__, unpacked.__dict__ = self._original.kind, self._original.attributes
        return unpacked


def saved_behind(value: object) -> tuple[SavedTensor, bool] | None:
    """For a stand-in: what it stands for, and whether that must not have changed."""
    if type(value) is not torch.Tensor or not value.is_meta or not torch_private.has_storage(value):
        return None
    return getattr(value.untyped_storage(), "_ebbtide_saved", None)
