"""Small exchanges between ranks."""

import json
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .._base.ranks import gather


def check_group(name: str, group: object) -> None:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} must be a process group that holds this rank, not {group!r}")


def summed(tensor: Tensor, group: ProcessGroup | None) -> Tensor:
    check_group("process_group", group)
    if group is None:
        return tensor
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def gather_json(value: object, group: ProcessGroup) -> list[Any]:
    """Unlike `all_gather_object`, this needs neither pickle nor NumPy."""
    has_cpu_backend = "cpu:" in dist.get_backend_config(group)
    device = "cpu" if has_cpu_backend else torch.accelerator.current_accelerator()
    text = json.dumps(value).encode()
    longest = max(map(int, gather(torch.tensor([len(text)], device=device), group)))
    padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8).to(device)
    return [json.loads(bytes(part.tolist())) for part in gather(padded, group)]
