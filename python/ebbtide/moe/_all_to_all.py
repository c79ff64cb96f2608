"""What the stages of one call hand each other, when the experts are spread over ranks.

In stage s every rank runs its s-th expert, on the rows that all ranks send it. The next stage's
rows, and the previous stage's results, travel meanwhile. So a rank holds the rows of three experts
at a time, and never those of all.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ._handoff import Batch, Handoff


@dataclass
class _Transfer:
    batch: Batch
    works: list[Any]

    def wait(self) -> Batch:
        while self.works:
            self.works.pop().wait()
        return self.batch


@dataclass(kw_only=True)
class AllToAllHandoff(Handoff):
    """Every rank starts the same transfers in the same order, also those that carry no rows."""

    group: ProcessGroup
    sent: list[list[int]]
    """The rows for each rank, by stage. A shared expert's stage has no entry."""
    received: list[list[int]]
    _arriving: _Transfer | None = field(default=None, init=False)
    _returning: _Transfer | None = field(default=None, init=False)

    def begin(self, *, backward: bool) -> None:
        super().begin(backward=backward)
        self._arriving = self._fetch(len(self.sent) - 1 if backward else 0)

    def take(self, stage: int) -> Batch:
        if stage >= len(self.sent):
            return super().take(stage)
        arriving = self._arriving
        assert arriving is not None
        self._arriving = self._fetch(stage - 1 if self.is_backward else stage + 1)
        return arriving.wait()

    def give_back(self, stage: int, batch: Batch) -> None:
        if stage >= len(self.sent):
            return
        span, pairs = self.spans[stage], []
        if self.tokens_need_gradient or not self.is_backward:
            pairs.append((self.rows[span], batch.rows))
        if self.weights_need_gradient and self.is_backward:
            pairs.append((self.grad_row_weights[span], batch.grad_weights))
        works = self._start(pairs, self.sent[stage], self.received[stage])
        previous, self._returning = self._returning, _Transfer(batch, works)
        if previous:
            previous.wait()

    def ranks_served(self, stage: int) -> int:
        return self.group.size() if stage < len(self.sent) else 1

    def finish(self) -> None:
        for transfer in filter(None, (self._arriving, self._returning)):
            transfer.wait()
        self._arriving = self._returning = None

    def _fetch(self, stage: int) -> _Transfer | None:
        if not 0 <= stage < len(self.sent):
            return None
        own, count = super().take(stage), sum(self.received[stage])
        shape = count, self.tokens.shape[1]
        batch = Batch(own.inputs.new_empty(shape), own.rows.new_empty(shape))
        # Backward sends the inputs again, which spares keeping k copies of every token.
        pairs = [(batch.inputs, own.inputs)]
        if self.is_backward:
            batch.weights = own.weights.new_empty(count)
            batch.grad_weights = torch.empty_like(batch.weights)
            pairs += [(batch.rows, own.rows), (batch.weights, own.weights)]
        return _Transfer(batch, self._start(pairs, self.received[stage], self.sent[stage]))

    def _start(
        self, pairs: list[tuple[Tensor, Tensor]], coming: list[int], going: list[int]
    ) -> list[Any]:
        return [
            dist.all_to_all_single(target, source, coming, going, self.group, async_op=True)
            for target, source in pairs
        ]
