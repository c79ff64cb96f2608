"""The copies of a layer's router that data parallelism keeps on several ranks."""

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._base import ranks, torch_private
from .._pager import paging
from ._local_experts import LocalExperts

_routers: "weakref.WeakKeyDictionary[LocalExperts, nn.Module]" = weakref.WeakKeyDictionary()
_ddp_groups: "weakref.WeakKeyDictionary[nn.Module, ProcessGroup]" = weakref.WeakKeyDictionary()


def fingerprint(router: nn.Module) -> int:
    """Of a trained weight that all ranks share, in forward. It differs once they drift apart."""
    weights = [weight for weight in router.parameters() if weight.requires_grad]
    if not weights and (ddp := torch_private.active_ddp()):
        weights = [weight for weight in torch_private.ddp_parameters(ddp) if weight.requires_grad]
    if not weights or ranks.is_dtensor(weight := min(weights, key=torch.Tensor.numel)):
        return 0
    with paging.resident(weight):
        return int(weight.detach().flatten().view(torch.int16).sum())


def note_ddp(router: nn.Module) -> None:
    """In forward, which is the only time that DDP shows itself."""
    if ddp := torch_private.active_ddp():
        _ddp_groups[router] = ddp.process_group


def groups(router: nn.Module) -> list[ProcessGroup]:
    """Those over which DDP or FSDP2 keeps this router the same."""
    if router in _ddp_groups:
        return [_ddp_groups[router]]
    weight: Any = next(filter(ranks.is_dtensor, router.parameters()), None)
    return [] if weight is None else list(weight.device_mesh.get_all_groups())


def check_mesh_at_steps(experts: LocalExperts, router: nn.Module) -> None:
    """FSDP2's mesh is hidden in forward, and shows again before the optimizer's step."""
    _hook_optimizers()
    _routers[experts] = router


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_meshes)


def _check_meshes(optimizer: torch.optim.Optimizer, *_: object) -> None:
    sharded = [
        pair for pair in _routers.items() if any(map(ranks.is_dtensor, pair[1].parameters()))
    ]
    if sharded:
        trained = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        for experts, router in sharded:
            if not trained.isdisjoint(map(id, experts.parameters())):
                experts.check_within(router)
