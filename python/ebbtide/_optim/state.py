"""The arrays that AdamW keeps for one parameter, and their form in a `state_dict`, which is fp32.

Packed arrays are plain tensors, also for a DTensor: they are of this rank's part.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .._base.ranks import is_dtensor, local, spread_like
from .._base.tensors import dense_strides, has_strides
from .._cpu.update import HostUpdater
from .._device.update import DEVICE_UPDATER
from .._device.vendors import is_on_device
from .._pager import paging, update
from .._pager.update import StateArray, Updater, state_arrays
from . import packing

State = dict[str, Any]


class _Packing(NamedTuple):
    wide: tuple[StateArray, ...]
    #: One for each of those, and then what they have for each group.
    packed: tuple[StateArray, ...]


_HOST_UPDATER = HostUpdater()
_WIDE = update.EXP_AVG, update.EXP_AVG_SQ, update.MAX_EXP_AVG_SQ, update.MASTER
_PACKINGS = (
    _Packing(_WIDE[:2], (update.EXP_AVG_CODES, update.EXP_AVG_SQ_CODES, update.SCALES)),
    _Packing((update.MASTER,), (update.MASTER_LOW, update.MASTER_TIES)),
)
#: By a packed array's name, the entry of a `state_dict` that it becomes, if any.
_UNPACKED_NAMES = {
    kind.name: None if kind.per_group else form.wide[index].name
    for form in _PACKINGS
    for index, kind in enumerate(form.packed)
}
OWN_NAMES = frozenset(["step", *(kind.name for kind in _WIDE), *_UNPACKED_NAMES])


def updater_for(parameter: torch.Tensor) -> Updater:
    return DEVICE_UPDATER if is_on_device(parameter) else _HOST_UPDATER


# For an update


def complete(state: State, parameter: torch.Tensor, amsgrad: bool, bits: int) -> list[Any]:
    """Returns this rank's part of each array that an update takes, or None where it lacks one."""
    if not isinstance(count := state.get("step", 0), torch.Tensor):
        state["step"] = _step_count(count)
    kinds = state_arrays(parameter.dtype, parameter.is_cpu, amsgrad, bits)
    for form in _PACKINGS:  # the parameter may have changed, or the state may have been set by hand
        if form.packed[0].name in state and not _still_serves(form, state, parameter, kinds):
            _replace(
                state, form.packed, _unpack(form, state, parameter) | _entries(state, form.wide)
            )
        if form.packed[0] in kinds and _entries(state, form.wide):
            _replace(state, form.wide, _pack(form, state, parameter, kinds))
    for kind in filter(None, kinds):
        if kind.name in state:
            _check(kind, state[kind.name], parameter)
        state[kind.name] = _placed(kind, parameter, state.get(kind.name))
    return [kind and local(state[kind.name]) for kind in kinds]


def _still_serves(
    form: _Packing, state: State, parameter: torch.Tensor, kinds: Sequence[StateArray | None]
) -> bool:
    """Groups follow the order of the addresses, so new strides need new groups."""
    are_wanted = all((kind in kinds) == (kind.name in state) for kind in form.packed)
    if not are_wanted or _entries(state, form.wide):
        return False
    _check(form.packed[0], first := state[form.packed[0].name], parameter)
    return has_strides(first, dense_strides(local(parameter)))


def _entries(state: State, kinds: Iterable[StateArray]) -> State:
    return {kind.name: state[kind.name] for kind in kinds if kind.name in state}


def _replace(state: State, old: Iterable[StateArray], new: State) -> None:
    state.update(new)
    for kind in old:
        state.pop(kind.name, None)


# To and from a state_dict


def unpacked_names(state: State) -> list[str]:
    names = (_UNPACKED_NAMES.get(name, name) for name in state)
    return [name for name in names if name is not None]


def unpacked(state: State, parameter: torch.Tensor) -> State:
    """The state itself if nothing in it is packed."""
    forms = [form for form in _PACKINGS if form.packed[0].name in state]
    wide = {name: a for form in forms for name, a in _unpack(form, state, parameter).items()}
    return {name: (wide | state)[name] for name in unpacked_names(state)} if forms else state


def converted(given: State, parameter: torch.Tensor, bits: int) -> State:
    """AdamW's own entries of a `state_dict`, as this parameter keeps them."""
    if missing := {"step", "exp_avg", "exp_avg_sq"} - given.keys():
        raise ValueError(f"the loaded state is not AdamW's: it lacks {sorted(missing)}")
    for name, array in _entries(given, _WIDE).items():
        check_alike(f"the loaded {name}", array, parameter)
    kinds = state_arrays(parameter.dtype, parameter.is_cpu, True, bits)
    state = {"step": _step_count(given["step"])}
    packings = {kind: form for form in _PACKINGS if form.packed[0] in kinds for kind in form.wide}
    for kind in (kind for kind in _WIDE if kind.name in given):
        if kind not in packings:
            state[kind.name] = _placed(kind, parameter, given[kind.name].detach())
        elif kind is packings[kind].wide[0]:
            state |= _pack(packings[kind], given, parameter, kinds)
    return state


def _pack(
    form: _Packing, state: State, parameter: torch.Tensor, kinds: Sequence[StateArray | None]
) -> State:
    for kind in form.wide:
        _check(kind, state.get(kind.name), parameter)
    targets = {kind: _placed(kind, parameter, None) for kind in form.packed if kind in kinds}
    packing.convert({kind: local(state[kind.name]) for kind in form.wide}, targets, packs=True)
    return {kind.name: array for kind, array in targets.items()}


def _unpack(form: _Packing, state: State, parameter: torch.Tensor) -> State:
    """Into tensors on the CPU, which a session pages."""
    sources = {kind: state[kind.name] for kind in form.packed if kind.name in state}
    for kind, array in sources.items():
        _check(kind, array, parameter)
    first = sources[form.packed[0]]
    if update.MASTER_LOW in sources:
        sources[packing.PARAMETER] = local(parameter)
    targets = {
        kind: paging.blank(first.shape, kind.dtype, strides=dense_strides(first))
        for kind in form.wide
    }
    packing.convert(sources, targets, packs=False)
    return {kind.name: spread_like(array, parameter) for kind, array in targets.items()}


# Single arrays


def check_alike(name: str, tensor: Any, parameter: Any) -> None:
    shape = tensor.shape if isinstance(tensor, torch.Tensor) else None
    if shape != parameter.shape:
        raise ValueError(f"{name} has the shape {shape}, but its parameter has {parameter.shape}")
    given, wanted = (t.placements if is_dtensor(t) else "one rank" for t in (tensor, parameter))
    if given != wanted:
        raise ValueError(f"{name} is placed as {given}, but its parameter as {wanted}")


def _check(kind: StateArray, array: Any, parameter: torch.Tensor) -> None:
    if kind in _WIDE:
        check_alike(kind.name, array, parameter)
    elif (shape := getattr(array, "shape", None)) != (own := kind.layout(local(parameter)).shape):
        raise ValueError(f"{kind.name} has the shape {shape}, but its parameter needs {own}")


def _placed(kind: StateArray, parameter: torch.Tensor, given: torch.Tensor | None) -> Any:
    part = updater_for(parameter).state_array(kind, local(parameter), local(given))
    if part is local(given):
        return given
    return spread_like(part, parameter) if kind in _WIDE else part


def _step_count(count: float) -> torch.Tensor:
    return torch.tensor(float(count), dtype=torch.float32, device="cpu")
