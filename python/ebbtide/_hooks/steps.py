"""Tells the scheduler when any optimizer steps, and so where one training step ends.

With several optimizers, a step is a whole round: it ends at the update of the one that comes last.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from .._base import torch_private
from .._base.errors import BudgetError, StorageError
from .._base.ranks import local
from .._base.tensors import Activity, Role, tensors_in
from .._pager.pager import Pager
from .stock_steps import has_stock_step


class StepWatcher:
    def __init__(
        self, pager: Pager, explaining: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._pager, self._memory, self._explaining = pager, pager.memory, explaining
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        #: Until there is one, a step ends with its backward.
        self.has_optimizer = False
        #: An attached optimizer leaves its updates to the next forward.
        self.overlaps = False
        self.count = 0
        #: These three are of the step under way.
        self.has_trained = False
        self._stepped_in_backward = False
        self._stepped: set[int] = set()
        self._last: Callable[[], object] = lambda: None

    @property
    def ends_with_backward(self) -> bool:
        return self._stepped_in_backward or not self.has_optimizer

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        self._last = lambda: None
        self.overlaps |= getattr(optimizer, "_ebbtide_overlaps", False)
        self._adopt(optimizer)

    def _adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Page the state that this optimizer has so far."""
        self.has_optimizer = True
        self.optimizers.add(optimizer)
        states = (state for state in optimizer.state.values() if isinstance(state, dict))
        values = tensors_in(value for state in states for value in state.values())
        self._memory.adopt(list(map(local, values)), Role.OPTIMIZER)

    def load_state(
        self, stock: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any
    ) -> None:
        stock(optimizer, *args, **kwargs)
        if not _pages_itself(optimizer):
            self._adopt(optimizer)

    def before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer not in self.optimizers:
            self._adopt(optimizer)
        if torch_private.in_backward():
            self._pager.backward.notice()
            return
        self._memory.begin(Activity.IDLE, True)
        if not (_pages_itself(optimizer) or has_stock_step(optimizer)):
            self._memory.vacate()

    def after_step(
        self, optimizer: torch.optim.Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        try:
            if not _pages_itself(optimizer):
                self._adopt(optimizer)
            if torch_private.in_backward():
                self._stepped_in_backward = True
                self._memory.begin(Activity.BACKWARD)
            elif self._comes_last(optimizer):
                self._last = weakref.ref(optimizer)
                self.end_step()
            else:
                self._stepped.add(id(optimizer))
                self._memory.begin(Activity.IDLE)
        except StorageError as error:
            self._pager.raise_later(error)
        except BudgetError as error:
            if not any(map(callable, (*args[1:], kwargs.get("closure")))):
                raise
            self._pager.raise_later(error)  # a closure's new gradients would make a second step

    def _comes_last(self, optimizer: torch.optim.Optimizer) -> bool:
        """It did before, or it follows the one that did, or that one has missed its turn."""
        last = self._last()
        is_known = last is None or last is optimizer
        return is_known or not self.has_trained or id(optimizer) in self._stepped

    def end_step(self) -> None:
        self.has_trained = self._stepped_in_backward = False
        self._stepped.clear()
        self.count += 1
        with self._explaining():
            self._memory.end_step()


def _pages_itself(optimizer: torch.optim.Optimizer) -> bool:
    return getattr(optimizer, "_ebbtide_pages_itself", False)
