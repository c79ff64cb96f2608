"""Asks the planner which change would cure a step's stalls, and puts its answer in words."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .._base.sizes import parse_size
from .report import Advice, Report

#: Of more RAM, a GPU's plan gets this much. See ebb_device_ram_bytes().
PLANNED_SHARE_OF_RAM = 45 / 64

_NOTABLE_STALL_SHARE = 0.1
#: Advice leaves the rest of the machine's memory, and of a device's, to others.
_MOST_OF_A_MEMORY = "90%"
# ebb_remedy
_OVERLAP, _IN_BACKWARD, _MORE_MEMORY, _MORE_RAM, _SMALLER_STATE, _FASTER_DISK = range(6)


def with_advice(
    report: Report,
    last_step: Callable[[], dict[str, Any]],
    optimizers: Iterable[torch.optim.Optimizer],
) -> Report:
    """If the last step stalled, the report keeps its trace until someone asks for the advice."""
    if report.last_step_stall_seconds > _NOTABLE_STALL_SHARE * report.last_step_seconds:
        advise = functools.partial(_advise, last_step(), *_allowed_options(list(optimizers)))
        vars(report)["_advise"] = advise
    return report


def _allowed_options(optimizers: list[Any]) -> tuple[bool, bool, float]:
    """Whether `overlap` and `in_backward` could be switched on, and would take effect, and the
    share of the state that `state_bits=8` would save."""
    are_ours = all(getattr(each, "_ebbtide_pages_itself", False) for each in optimizers)
    if not (optimizers and are_ours):
        return False, False, 0
    saving = min(each._saving_of_8_bits() for each in optimizers)
    if any(each._in_backward or each._shards for each in optimizers):
        return False, False, saving
    is_alone = not (dist.is_available() and dist.is_initialized())
    return not any(each._overlap for each in optimizers), is_alone, saving


def _advise(
    step: dict[str, Any], may_overlap: bool, may_update_early: bool, state_saving: float
) -> Advice | None:
    is_of_device = "ram_budget_bytes" in step
    budgets = [step["budget_bytes"], step.get("ram_budget_bytes", 0)]
    wholes = [step.get("whole_device_bytes"), None]
    first_bytes, second_bytes = (
        max(parse_size(_MOST_OF_A_MEMORY, name="memory", whole_bytes=whole) - budget, 0)
        for budget, whole in zip(budgets, wholes, strict=True)
    )
    remedy, added_bytes, step_ns, changed_step_ns = _native.plan_remedy(
        (step["points"], step["pieces"], step["uses"]),
        (step["tiers"], step["margin_bytes"], step["strategy"]),
        may_overlap,
        may_update_early and not step["took_the_norm"],
        (first_bytes, int(second_bytes * PLANNED_SHARE_OF_RAM)),
        state_saving,
    )
    changes = {
        _OVERLAP: "AdamW(overlap=True)",
        _IN_BACKWARD: "AdamW(in_backward=True)",
        _MORE_MEMORY: _budget("device_" * is_of_device + "memory", budgets[0] + added_bytes),
        _MORE_RAM: _budget("memory", budgets[1] + int(added_bytes / PLANNED_SHARE_OF_RAM)),
        _SMALLER_STATE: "AdamW(state_bits=8)",
        _FASTER_DISK: "a disk that is twice as fast",
    }
    if remedy not in changes:
        return None
    return Advice(
        change=changes[remedy], seconds_before=step_ns / 1e9, seconds_after=changed_step_ns / 1e9
    )


def _budget(name: str, size_bytes: int) -> str:
    return f'Session({name}="{-(-size_bytes // 2**20)}MiB")'
