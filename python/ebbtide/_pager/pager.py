"""An open session, as the memories, the optimizer and the integrations see it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch

from .._base.errors import Error
from .._base.tensors import Activity, is_movable
from .memory import Memory
from .pending import Pending


class Backward(Protocol):
    """What follows the backward passes."""

    def notice(self) -> None:
        """Called by every hook that may be the first of a backward pass."""

    def declare(self, gradient: torch.Tensor, key: int) -> bool:
        """Let the gradient of the parameter with this id leave, if nobody else relies on it."""

    def keep_for_this_node(self, holders: list[object]) -> None:
        """Until a hook finds that backward has gone on."""


class Pager(ABC):
    """The hooks supply what only they can know."""

    backward: Backward

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.pending = Pending(memory)
        #: Passes are trial runs, which later steps will not repeat.
        self.rehearsing = False
        self._late_error: Error | None = None

    @property
    def is_resting(self) -> bool:
        return self.memory.is_resting

    @abstractmethod
    def is_in_pass(self) -> bool:
        """Whether this thread is in a forward or a backward."""

    @abstractmethod
    def saving(self) -> AbstractContextManager[object]:
        """Outside the model: inside the block, backward will fetch what an operator saves."""

    @abstractmethod
    def remove(self) -> None:
        """Take the hooks away."""

    def hold(self, tensors: Sequence[object], *, write: bool = False, key: int = 0) -> object:
        """Keeps tensors in memory, and up to date, for as long as the result lives."""
        self.backward.notice()
        self.pending.finish_for(tensors)
        return self.memory.hold(list(filter(self.memory.is_movable, tensors)), key=key, write=write)

    @contextmanager
    def holding(self, tensors: Sequence[object], *, write: bool, key: int = 0) -> Iterator[None]:
        # In a list, to let go even while a traceback keeps this frame alive.
        holds = [self.hold(tensors, write=write, key=key)]
        # Whoever asks may keep the address, and so counts as a holder.
        holds += [t.untyped_storage() for t in filter(is_movable, tensors)]
        try:
            yield
        finally:
            holds.clear()

    @contextmanager
    def apart(self, activity: Activity) -> Iterator[None]:
        """Between passes, makes a pass of some other work, so that its tensors stream."""
        if self.is_in_pass():
            yield
            return
        self.memory.begin(activity)
        try:
            yield
        finally:
            self.memory.begin(Activity.IDLE)

    def finish_updates(self) -> None:
        """Make the pending updates now. Between steps they stream as a pass of their own."""
        if self.pending.has_updates:
            with self.apart(Activity.EVALUATING):
                self.pending.finish_updates()

    def finish_changes(self) -> None:
        self.finish_updates()
        self.pending.finish_all()

    def raise_later(self, error: Error) -> None:
        """The step is taken. An error from it now would make the caller take it again."""
        self._late_error = error.with_traceback(None)

    def raise_late_error(self) -> None:
        error, self._late_error = self._late_error, None
        if error:
            raise error
