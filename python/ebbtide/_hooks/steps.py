"""Tells the scheduler when any optimizer steps, and so where one training step ends."""

import weakref

import torch

from .._base.compiled import Graphs
from .._base.errors import BudgetError, StorageError
from .._base.ranks import local
from .._base.tensors import Activity, Role
from .._pager.pager import Pager


class StepWatcher:
    def __init__(self, pager: Pager, graphs: Graphs) -> None:
        self._pager, self._memory, self._graphs = pager, pager.memory, graphs
        #: Until there is one, a step ends with its backward.
        self.has_optimizer = False
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Page the state that this optimizer has so far."""
        self.has_optimizer = True
        self.optimizers.add(optimizer)
        states = (state for state in optimizer.state.values() if isinstance(state, dict))
        values = [local(value) for state in states for value in state.values()]
        self._memory.adopt(values, Role.OPTIMIZER)

    def before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self.has_optimizer = True
        self.optimizers.add(optimizer)
        self._memory.begin(Activity.IDLE, True)
        if not _pages_itself(optimizer):
            self._memory.vacate()

    def after_step(
        self, optimizer: torch.optim.Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        try:
            if not _pages_itself(optimizer):
                self.adopt(optimizer)
            self.end_step()
        except StorageError as error:
            self._pager.raise_later(error)
        except BudgetError as error:
            if not any(map(callable, (*args[1:], kwargs.get("closure")))):
                raise
            self._pager.raise_later(error)  # a closure's new gradients would make a second step

    def end_step(self) -> None:
        with self._graphs.advising():
            self._memory.end_step()


def _pages_itself(optimizer: torch.optim.Optimizer) -> bool:
    return getattr(optimizer, "_ebbtide_pages_itself", False)
