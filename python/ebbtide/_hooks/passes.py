"""What is known of the forward pass that each thread is in."""

import threading
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field

from torch import nn

from .._base import torch_private
from .._base.layers import Rule
from .._base.tensors import Activity, Vigil
from .recompute.planned import Drops
from .saved import Originals

PLANNED_RULE = Rule()
#: The key of the running `Pass` in PyTorch's thread-local state, for autograd's thread.
ENCLOSING = "ebbtide.pass"


@dataclass(slots=True)
class Call:
    """A module's forward, while it runs."""

    module: nn.Module
    rule: Rule
    saves: int = 0
    hold: object = None
    #: It is compiled, and has yet to show by which back end.
    awaits_backend: bool = False
    #: If its graphs run in steps, the ids of its weights and buffers.
    graph_weights: set[int] | None = None
    _undo: ExitStack | None = None

    @property
    def undo(self) -> ExitStack:
        self._undo = self._undo or ExitStack()
        return self._undo

    def end(self) -> None:
        self.hold = None
        if self._undo:
            self._undo.close()


@dataclass(slots=True, weakref_slot=True)
class Pass:
    """The outermost of them."""

    activity: Activity
    hooks_saving: bool
    originals: Originals
    calls: list[Call] = field(default_factory=list)
    entries: int = 0
    vigil: Vigil = Vigil.AWAKE
    #: The saving hooks are pushed only if the scheduler wakes.
    owes_hooks: bool = False
    drops: Drops | None = None

    def let_go(self, *, of_all: bool = False) -> None:
        self.originals.let_go(of_all=of_all)
        if self.drops:
            self.drops.settle(for_good=of_all)


class _Thread(threading.local):
    current: Pass | None = None


class Passes:
    def __init__(self) -> None:
        self._thread = _Thread()
        self.layers_run = 0
        self.fully_sharded: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @property
    def current(self) -> Pass | None:
        return self._thread.current

    @current.setter
    def current(self, begun: Pass | None) -> None:
        self._thread.current = begun

    def is_gathered(self, call: Call) -> bool:
        """FSDP gathers a module's weights for each use, and frees them again by itself."""
        return bool(self.fully_sharded) and call.module in self.fully_sharded


def enclosing_pass() -> Pass | None:
    """The forward from which this backward pass was called, on whichever thread."""
    found = torch_private.get_from_tls(ENCLOSING)() if torch_private.is_in_tls(ENCLOSING) else None
    return found if found and found.calls else None
