"""The arrays that AdamW keeps for one parameter."""

import functools
from typing import Any

import torch

from .._base.ranks import is_dtensor, local, spread_like
from .._cpu.update import HostUpdater
from .._device.update import DEVICE_UPDATER
from .._pager.memory import StateArray, Updater

State = dict[str, Any]

_HOST_UPDATER = HostUpdater()
_WIDE = EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ, MASTER = [
    StateArray(name, torch.float32)
    for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "master")
]


def updater_for(parameter: torch.Tensor) -> Updater:
    return DEVICE_UPDATER if parameter.is_cuda else _HOST_UPDATER


@functools.cache
def _kinds(dtype: torch.dtype, amsgrad: bool) -> tuple[StateArray | None, ...]:
    """In the order of ebb_adamw_array."""
    master = None if dtype is torch.float32 else MASTER
    return EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ if amsgrad else None, master


def usual_arrays(state: State, parameter: torch.Tensor, amsgrad: bool) -> list[Any] | None:
    """What `complete` returns, if a quick look shows that it has nothing to do."""
    if type(state.get("step")) is not torch.Tensor or not parameter.is_contiguous():
        return None
    is_usual, shape, arrays = updater_for(parameter).is_usual_state, parameter.shape, []
    for kind in _kinds(parameter.dtype, amsgrad):
        array = kind and state.get(kind.name)
        if kind and not (
            isinstance(array, torch.Tensor)
            and array.dtype is kind.dtype
            and array.shape == shape
            and array.is_contiguous()
            and is_usual(array, parameter)
        ):
            return None
        arrays.append(array)
    return None if is_dtensor(parameter) else arrays


def complete(state: State, parameter: torch.Tensor, amsgrad: bool) -> list[Any]:
    """Returns this rank's part of each array that an update takes, or None where it lacks one."""
    if not isinstance(count := state.get("step", 0), torch.Tensor):
        state["step"] = _step_count(count)
    kinds = _kinds(parameter.dtype, amsgrad)
    for kind in filter(None, kinds):
        if kind.name in state:
            check_alike(kind.name, state[kind.name], parameter)
        state[kind.name] = _placed(kind, parameter, state.get(kind.name))
    return [kind and local(state[kind.name]) for kind in kinds]


def converted(given: State, parameter: torch.Tensor) -> State:
    """AdamW's own entries of a `state_dict`, as this parameter keeps them."""
    if missing := {"step", "exp_avg", "exp_avg_sq"} - given.keys():
        raise ValueError(f"the loaded state is not AdamW's: it lacks {sorted(missing)}")
    state = {"step": _step_count(given["step"])}
    for kind in _WIDE:
        if kind.name in given:
            check_alike(f"the loaded {kind.name}", given[kind.name], parameter)
            state[kind.name] = _placed(kind, parameter, given[kind.name].detach())
    return state


def check_alike(name: str, tensor: Any, parameter: Any) -> None:
    shape = tensor.shape if isinstance(tensor, torch.Tensor) else None
    if shape != parameter.shape:
        raise ValueError(f"{name} has the shape {shape}, but its parameter has {parameter.shape}")
    given, wanted = (t.placements if is_dtensor(t) else "one rank" for t in (tensor, parameter))
    if given != wanted:
        raise ValueError(f"{name} is placed as {given}, but its parameter as {wanted}")


def _placed(kind: StateArray, parameter: torch.Tensor, given: torch.Tensor | None) -> Any:
    part = updater_for(parameter).state_array(kind, local(parameter), local(given))
    return given if part is local(given) else spread_like(part, parameter)


def _step_count(count: float) -> torch.Tensor:
    return torch.tensor(float(count), dtype=torch.float32, device="cpu")
