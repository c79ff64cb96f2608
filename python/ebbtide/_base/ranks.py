"""Parameters that are spread over several processes."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from . import torch_private

_SPLIT_GROUP = "_ebbtide_split_group"
_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))


class _GroupReference:
    """A process group can be neither copied nor pickled, and its parameter must be."""

    def __init__(self, group: ProcessGroup | None = None) -> None:
        self.group = group

    def __deepcopy__(self, _: object) -> "_GroupReference":
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _GroupReference, ()


def mark_split(parameter: torch.Tensor, group: ProcessGroup) -> None:
    """Say that each rank of `group` has another parameter in this place, such as its own expert."""
    setattr(parameter, _SPLIT_GROUP, _GroupReference(group))


def is_dtensor(value: object) -> bool:
    if type(value) in _PLAIN:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor, sharing its memory. Anything else as it is."""
    return torch_private.local_tensor(tensor) if is_dtensor(tensor) else tensor


def spread_like(part: torch.Tensor, parameter: Any) -> Any:
    """The opposite of `local`, for a tensor that has the shape of this parameter."""
    if not is_dtensor(parameter):
        return part
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        part,
        parameter.device_mesh,
        parameter.placements,
        shape=parameter.shape,
        stride=parameter.stride(),
    )


def split_groups(parameter: Any) -> tuple[ProcessGroup, ...]:
    """The groups whose other ranks hold what this rank lacks of a parameter."""
    groups = []
    if is_dtensor(parameter):
        mesh, placements = parameter.device_mesh, enumerate(parameter.placements)
        groups += [mesh.get_group(dim) for dim, how in placements if not how.is_replicate()]
    reference = getattr(parameter, _SPLIT_GROUP, None)
    if reference is not None and reference.group is not None:
        groups.append(reference.group)
    return tuple(groups)


def gather(tensor: torch.Tensor, group: ProcessGroup) -> list[torch.Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(parts, tensor, group=group)
    return parts


def sum_over(value: float, groups: Iterable[ProcessGroup], device: torch.device) -> float:
    """In the order of the ranks, so that all get the same bits."""
    for group in groups:
        own = torch.tensor([value], dtype=torch.float64, device=device)
        value = sum(torch.cat(gather(own, group)).tolist())
    return value
