"""Clipping by the gradient norm."""

import math
from collections.abc import Callable, Sequence

import torch
from torch.distributed import ProcessGroup

from .._base import torch_private
from .._base.compiled import is_inside_compiled_code
from .._base.ranks import local, split_groups, sum_over
from .._pager import paging, recovery
from .._pager.update import Updater
from .state import updater_for


def gradient_norm(parameters: Sequence[torch.Tensor], group: ProcessGroup | None) -> float:
    """Over all shards. A rank takes part in each sum even if it has no gradient to add."""
    kinds: dict[tuple[ProcessGroup, ...], dict[Updater, list[torch.Tensor]]] = {}
    with torch_private.no_subclass_function():
        for parameter in parameters:
            by_updater = kinds.setdefault(split_groups(parameter), {})
            if parameter.grad is not None:
                by_updater.setdefault(updater_for(parameter), []).append(local(parameter.grad))
    device = parameters[0].device if parameters else torch.device("cpu")
    squares = 0.0
    for groups, by_updater in kinds.items():
        own = sum(updater.sum_squares(gradients) for updater, gradients in by_updater.items())
        squares += sum_over(own, groups, device)
    return math.sqrt(sum_over(squares, () if group is None else (group,), device))


def scale(gradients: Sequence[torch.Tensor], factor: float, when_begun: Callable[[], None]) -> None:
    """Multiply the gradients, all or none. In a session, one that nobody else holds only carries
    the factor until something looks at it, and the update takes it along in its own pass."""
    parts = [local(gradient) for gradient in gradients if factor != 1]
    with torch_private.no_subclass_function():
        updaters = list(map(updater_for, parts))
    joint = updaters[0].joint_scaling(parts, factor) if len(set(updaters)) == 1 else None
    alone = [] if joint else list(zip(parts, updaters, strict=True))
    pager = paging.pager
    defers = pager is not None and not is_inside_compiled_code()
    # PyTorch multiplies a gradient once for each time that it is listed.
    defers = defers and len(set(map(id, parts))) == len(parts)
    waits = [bool(pager and defers and pager.pending.may_wait(part)) for part, _ in alone]
    scalings = [updater.scaling(part, factor) for part, updater in alone]

    def commit() -> None:
        torch.autograd.graph.increment_version(gradients if parts else ())
        when_begun()
        if joint and pager:
            pager.pending.add_update(joint, parts, False)
        elif joint:
            joint.run()
        for scaling, (part, _), may_wait in zip(scalings, alone, waits, strict=True):
            if pager:
                pager.pending.add_scaling(scaling, part, may_wait)
            else:
                scaling.run()

    recovery.change_tensors(commit)
