"""Moves experts between ranks, each with its gradients and its optimizer state.

Every rank keeps its number of experts, so the moves form rings: each rank in a ring sends one
expert on, and takes another into the same memory, a slice at a time.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .._pager import paging, recovery
from ._collectives import gather_json
from ._local_experts import LocalExperts

_SLICE_BYTES = 2 << 20
_WEIGHT, _GRADIENT, _STATE = "weight", "gradient", "state."

#: Ranks, each with the seat whose expert goes to the next.
Ring = list[tuple[int, int]]


def migrate(
    experts: LocalExperts, ranks: Sequence[int], optimizer: torch.optim.Optimizer | None
) -> bool:
    """Whether any expert moved."""
    seating, group = experts.seating, experts.seating.group
    reports = gather_json(_report(experts, ranks, optimizer), group)
    _check(reports, len(seating.own))
    rings = list(_rings(seating.experts, reports[0]["ranks"]))
    for ring in rings:
        _check_treated_alike([reports[rank]["seats"][seat] for rank, seat in ring])

    with recovery.spoiling(experts.parameters(), "a migration of experts was left half done"):
        _turn(rings, experts, optimizer, reports)
    return bool(rings)


def _turn(
    rings: list[Ring],
    experts: LocalExperts,
    optimizer: torch.optim.Optimizer | None,
    reports: list[dict[str, Any]],
) -> None:
    seating, group = experts.seating, experts.seating.group
    seats = list(map(list, seating.experts))
    for ring in rings:
        for index, (rank, seat) in enumerate(ring):
            (source, source_seat), (target, _) = ring[index - 1], ring[(index + 1) % len(ring)]
            seats[rank][seat] = seating.experts[source][source_seat]
            if rank == group.rank():
                arriving = reports[source]["seats"][source_seat]
                for matrix, offer in zip(_matrices(experts, seat), arriving, strict=True):
                    _replace(matrix, offer["items"], optimizer, _Link(group, source, target))
    experts.seating = seating.with_experts(seats)


def _rings(seats: Sequence[Sequence[int]], ranks: Sequence[int]) -> Iterator[Ring]:
    leaving = [[s for s, e in enumerate(own) if ranks[e] != r] for r, own in enumerate(seats)]
    for rank in range(len(seats)):
        path: Ring = []
        while leaving[rank]:  # as many leave a rank as come, so this ends where it began
            path.append((rank, leaving[rank].pop()))
            rank = ranks[seats[rank][path[-1][1]]]
            if rank in (visited := [r for r, _ in path]):
                yield path[visited.index(rank) :]
                del path[visited.index(rank) :]


def _matrices(experts: LocalExperts, seat: int) -> tuple[Tensor, Tensor]:
    return experts.weight1[seat], experts.weight2[seat]


def _belongings(matrix: Tensor, optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    state = optimizer.state.get(matrix, {}) if optimizer else {}
    items = {_WEIGHT: matrix} | {_STATE + key: value for key, value in state.items()}
    return items if matrix.grad is None else items | {_GRADIENT: matrix.grad}


# Before anything moves, all ranks learn everything that could make one of them refuse.


def _report(
    experts: LocalExperts, ranks: Sequence[int], optimizer: torch.optim.Optimizer | None
) -> dict[str, Any]:
    try:
        if not isinstance(optimizer, torch.optim.Optimizer | None):
            raise TypeError(f"optimizer must be an Optimizer or None, not {optimizer!r}")
        recovery.finish_updates()
        recovery.check_sound(experts.parameters())
        groups = enumerate(optimizer.param_groups if optimizer else ())
        group_of = {id(tensor): index for index, group in groups for tensor in group["params"]}

        def offer(matrix: Tensor) -> dict[str, Any]:
            items = {key: _describe(key, v) for key, v in _belongings(matrix, optimizer).items()}
            return {"treatment": [matrix.requires_grad, group_of.get(id(matrix))], "items": items}

        seats = [list(map(offer, _matrices(experts, s))) for s in range(len(experts.weight1))]
        return {"ranks": torch.as_tensor(ranks).tolist(), "seats": seats}
    except (TypeError, ValueError) as error:
        return {"error": str(error)}


def _describe(key: str, value: object) -> dict[str, Any]:
    if isinstance(value, bool | int | float | str | None):
        return {"value": value}
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        raise TypeError(f"'{key}' is neither a dense tensor nor a number")
    dtype = str(value.dtype).removeprefix("torch.")
    return {"shape": list(value.shape), "dtype": dtype, "on_cpu": value.is_cpu}


def _check(reports: list[dict[str, Any]], share: int) -> None:
    for rank, report in enumerate(reports):
        if "error" in report:
            raise ValueError(f"rank {rank} cannot move its experts: {report['error']}")
        if report["ranks"] != reports[0]["ranks"]:
            raise ValueError(f"ranks 0 and {rank} ask for different placements of the experts")
    ranks, wanted = reports[0]["ranks"], sorted(list(range(len(reports))) * share)
    if not isinstance(ranks, list) or sorted(r if type(r) is int else -1 for r in ranks) != wanted:
        raise ValueError(
            f"a placement must give {share} experts to each of {len(reports)} ranks; it is {ranks}"
        )


def _check_treated_alike(offers: list[list[dict[str, Any]]]) -> None:
    treatments = [[matrix["treatment"] for matrix in expert] for expert in offers]
    if any(treatment != treatments[0] for treatment in treatments):
        raise ValueError(
            "experts that change places must be in the same parameter group, and all or none frozen"
        )


@dataclass(frozen=True)
class _Link:
    """This rank's place in a ring."""

    group: ProcessGroup
    source: int
    target: int

    def pass_on(self, leaving: Tensor | None, arriving: Tensor | None, via: torch.device) -> None:
        """The two may be one tensor."""
        for sent, filled in itertools.zip_longest(_slices(leaving), _slices(arriving)):
            operations = []
            if sent is not None:
                with paging.resident(sent):
                    outgoing = sent.to(via, copy=True, memory_format=torch.contiguous_format)
                operations.append(self._operation(dist.isend, outgoing, self.target))
            if filled is not None:
                incoming = torch.empty(filled.shape, dtype=filled.dtype, device=via)
                operations.append(self._operation(dist.irecv, incoming, self.source))
            for work in dist.batch_isend_irecv(operations):
                work.wait()
            if filled is not None:
                with paging.resident(filled, write=True):
                    filled.copy_(incoming)

    def _operation(self, kind: Any, tensor: Tensor, peer: int) -> "dist.P2POp":
        return dist.P2POp(kind, tensor, group=self.group, group_peer=peer)


def _slices(tensor: Tensor | None) -> Sequence[Tensor]:
    if tensor is None or tensor.numel() == 0:
        return ()
    rows = torch.atleast_1d(tensor.detach())
    return torch.split(rows, math.ceil(_SLICE_BYTES * len(rows) / rows.nbytes))


def _replace(
    matrix: Tensor, offers: dict[str, Any], optimizer: torch.optim.Optimizer | None, link: _Link
) -> None:
    """Send a matrix away with all that belongs to it, and take what is offered in its place."""
    leaving, arrived = _belongings(matrix, optimizer), {}
    for key in sorted(leaving.keys() | offers.keys()):
        old = leaving.get(key)
        if key in offers:
            arrived[key] = _room_for(key, offers[key], old, matrix)
        tensors = [item if isinstance(item, Tensor) else None for item in (old, arrived.get(key))]
        link.pass_on(tensors[0], tensors[1], matrix.device)
    del arrived[_WEIGHT]
    matrix.grad = arrived.pop(_GRADIENT, None)
    if optimizer is not None:
        optimizer.state.pop(matrix, None)
        for key in filter(arrived.__contains__, offers):
            optimizer.state[matrix][key.removeprefix(_STATE)] = arrived[key]


def _room_for(key: str, offer: dict[str, Any], old: object, matrix: Tensor) -> Any:
    if "value" in offer:
        return offer["value"]
    if old is not None and _describe(key, old) == offer:
        return old
    dtype = getattr(torch, offer["dtype"])
    if offer["on_cpu"]:
        return paging.blank(offer["shape"], dtype, as_state=key != _GRADIENT)
    return matrix.new_empty(offer["shape"], dtype=dtype)
