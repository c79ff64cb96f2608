"""Keeps a device's weights in place, as ordinary tensors, for a step that has no hooks."""

import torch

from .._base import torch_private
from .._base.tensors import Role
from .blocks import Scheduler
from .gate import Hold


class Rest:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        # Not gradients, which the step may free. A stock optimizer's state counts as parameters.
        self._blocks = [b for b in scheduler.live_blocks() if b.role == Role.PARAMETER]
        self.tensors: list[torch.Tensor] = [
            tensor for block in self._blocks for tensor in block.contents.followers()
        ]
        with torch_private.no_torch_function():
            self._hold = Hold(scheduler, self.tensors, key=0, write=True)

    def end(self) -> None:
        """A view that was taken meanwhile keeps only its own block in place."""
        scheduler = self._scheduler
        with torch_private.no_torch_function():
            for block in self._blocks:
                if block.contents.has_strays():
                    scheduler.end_later(scheduler.acquire([block], block.key, True))
            self._hold.end_now()
