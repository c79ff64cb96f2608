"""One rank's share of the experts of a layer."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from .._base import ranks, torch_private
from .._base.errors import Error
from . import _total_norm
from ._experts import Experts
from ._placement import ExpertPlacer, Seating


class LocalExperts(Experts, torch_private.ModuleWithConversion):
    """`weight1[s]` and `weight2[s]` are those of the expert `seating.own[s]`.

    Every rank draws the numbers of all experts and keeps its own. So with one seed the experts
    differ from each other, and are those of a layer that is not spread.
    """

    def __init__(self, num_experts: int, *sizes: int, group: ProcessGroup, **options: Any) -> None:
        self.placer = ExpertPlacer(num_experts, group.size())
        share = num_experts // group.size()
        starts = range(0, num_experts, share)
        self.seating = Seating(group, tuple(tuple(range(e, e + share)) for e in starts))
        super().__init__(num_experts, *sizes, **options)
        self._mark_split()

    def _seat_of(self, expert: int) -> int | None:
        return self.seating.own.index(expert) if expert in self.seating.own else None

    def check_usable(self) -> None:
        """Refuse the set-ups in which the experts would train wrongly."""
        self._mark_split()  # again, as loading with assign=True makes new parameters
        self._check_wrapping(torch_private.active_ddp())

    def check_within(self, model: nn.Module) -> None:
        """The same, before any forward, and with the whole model in view."""
        self._check_wrapping(
            model if isinstance(model, nn.parallel.DistributedDataParallel) else None
        )
        sharded: Iterable[Any] = filter(ranks.is_dtensor, model.parameters())
        for rank_count in {parameter.device_mesh.size() for parameter in sharded}:
            self._check_same_ranks("FSDP", rank_count)

    def _check_wrapping(self, ddp: nn.parallel.DistributedDataParallel | None) -> None:
        if getattr(self.weight1, torch_private.FSDP_MARK, False):
            raise Error(
                "FSDP would mix the experts of different ranks: pass them to fully_shard as "
                "ignored_params"
            )
        if ddp is None:
            return
        first = self.weight1[0]
        if any(parameter is first for parameter in torch_private.ddp_parameters(ddp)):
            raise Error(
                "DistributedDataParallel has overwritten this rank's experts with the first "
                "rank's: call ebbtide.moe.exclude_experts_from_ddp(model) before wrapping it"
            )
        self._check_same_ranks("DistributedDataParallel", ddp.process_group.size())
        if ddp.find_unused_parameters and ddp.process_group is self.seating.group:
            raise Error(
                "with find_unused_parameters, the ranks may start DistributedDataParallel's "
                "transfers and the experts' in different orders: give the layer an "
                "expert_parallel_group of its own, from torch.distributed.new_group()"
            )

    def _check_same_ranks(self, wrapper: str, rank_count: int) -> None:
        if rank_count != self.seating.group.size():
            raise Error(
                f"expert_parallel_group has {self.seating.group.size()} ranks, and {wrapper} "
                f"{rank_count}: they must be the same ranks, since copies of an expert are not "
                "kept in step"
            )

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "rank": self.seating.group.rank(),
            "experts": list(map(list, self.seating.experts)),
            "loads": self.placer.loads.tolist(),
            "steps": self.placer.steps,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        group = self.seating.group
        there, here = (state["rank"], len(state["experts"])), (group.rank(), group.size())
        if there != here:
            raise ValueError(
                "these are the experts of rank {} of {}, not of rank {} of {}".format(*there, *here)
            )
        self.seating = self.seating.with_experts(state["experts"])
        self.placer.loads = torch.tensor(state["loads"], dtype=torch.float64, device="cpu")
        self.placer.steps = state["steps"]

    def _mark_split(self) -> None:
        _total_norm.cover(self)
        for parameter in self.parameters():
            ranks.mark_split(parameter, self.seating.group)

    def _around_conversion(self, convert: Callable[[], object]) -> None:
        convert()
        self._mark_split()


def exclude_experts_from_ddp(model: nn.Module) -> None:
    """Keep DistributedDataParallel from broadcasting and averaging experts that are spread over
    ranks. Call it on the very module that you are about to wrap."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError("call exclude_experts_from_ddp before the model is wrapped")
    names = list(getattr(model, torch_private.DDP_IGNORED, ()))
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, LocalExperts):
            names += [name for name, _ in module.named_parameters(prefix)]
    torch_private.ignore_in_ddp(model, names)
