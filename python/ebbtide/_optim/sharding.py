"""Optimizer state shared out among the ranks that hold copies of one model."""

from collections.abc import Collection, Iterable, Sequence

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from .._base.ranks import split_groups
from .._pager import paging


class Shards:
    """Each parameter has one owner, which keeps its state, updates it and sends it to the rest."""

    def __init__(self, group: ProcessGroup | bool) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError("shard_state needs torch.distributed.init_process_group() first")
        if group is not True and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"shard_state must be True, False or a process group; it is {group!r}")
        self._group = None if group is True else group
        self._rank = dist.get_rank(self._group)
        self._owners: dict[torch.Tensor, int] = {}
        # Frozen parameters have no state, so they must not tip the balance of the others.
        self._loads = {trained: [0] * dist.get_world_size(self._group) for trained in (True, False)}

    def __reduce__(self) -> str:
        raise TypeError("an optimizer with shard_state cannot be copied: use ebbtide.save")

    def add(self, parameters: Iterable[torch.Tensor]) -> None:
        """Largest first, each to the rank with the least. What differs by rank stays with each."""
        copies = (parameter for parameter in parameters if not split_groups(parameter))
        for parameter in sorted(copies, key=torch.Tensor.numel, reverse=True):
            loads = self._loads[parameter.requires_grad]
            owner = self._owners[parameter] = loads.index(min(loads))
            loads[owner] += parameter.numel()

    def owns(self, parameter: torch.Tensor) -> bool:
        return self._owners.get(parameter, self._rank) == self._rank

    def check_loaded(self, with_state: Collection[torch.Tensor]) -> None:
        if with_state and not any(map(self.owns, with_state)) and self._loads[True][self._rank]:
            raise ValueError(
                f"the loaded state is another rank's shard, not that of rank {self._rank}: save "
                "and load each rank's own, or use ebbtide.save and ebbtide.load"
            )

    def exchange(self, updated: Sequence[torch.Tensor]) -> None:
        """After each rank has updated those of its own that are in `updated`."""
        if not self._owners:
            return
        own = set(updated)
        device = next(iter(self._owners)).device
        changed = torch.tensor([p in own for p in self._owners], dtype=torch.int32, device=device)
        dist.all_reduce(changed, group=self._group)
        for (parameter, owner), was_updated in zip(
            self._owners.items(), changed.tolist(), strict=True
        ):
            if was_updated:
                self._broadcast(parameter, owner)

    def _broadcast(self, parameter: torch.Tensor, owner: int) -> None:
        for part in paging.slices(parameter.detach()):
            with paging.resident(part, write=owner != self._rank):
                flat = part.contiguous()
                dist.broadcast(flat, group=self._group, group_src=owner)
                if flat is not part and owner != self._rank:
                    part.copy_(flat)
        torch.autograd.graph.increment_version(parameter)
