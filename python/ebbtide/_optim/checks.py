"""Checks the tensors of an update, and remembers what has passed.

The checks take longer than the update of a small tensor. So they are made again only for tensors
that are unlike those of an earlier step.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._base.ranks import is_dtensor, local
from .._base.tensors import DTYPE_CODES
from .._base.torch_private import likeness, storage_id
from .._pager import paging
from .._pager.update import state_arrays
from .state import State, check_alike, complete, updater_for

_ABSENT = object()


class _Completed(NamedTuple):
    circumstances: tuple[Any, ...]
    #: Of each array that an update takes, or _ABSENT, and then of the count of steps.
    names: list[Any]
    is_alike: Callable[..., bool]
    storages: list[int]


class Checks:
    """Nothing here keeps a tensor alive, and none of it relies on a parameter's id being unique.
    DTensors are checked every time, since their placements are no part of their likeness."""

    def __init__(self) -> None:
        # By class too, which a gradient changes while it carries a factor.
        self._gradients: dict[tuple[int, type], Callable[..., bool]] = {}
        self._states: dict[int, _Completed] = {}

    def check_gradient(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        key = id(parameter), type(gradient)
        is_alike = self._gradients.get(key)
        if is_alike is None or not is_alike(parameter, gradient):
            _check_gradient(parameter, gradient)
            if not is_dtensor(parameter):
                self._gradients[key] = likeness([parameter, gradient])

    def state_arrays(
        self, state: State, parameter: torch.Tensor, amsgrad: object, bits: int
    ) -> list[Any]:
        """As `complete`."""
        session = paging.pager and weakref.ref(paging.pager)
        known = self._states.get(id(parameter))
        if known and known.circumstances == (amsgrad, bits, session, *state):
            *arrays, step = map(state.get, known.names)
            present = [array for array in arrays if array is not None]
            is_alike = len(present) == len(known.storages) and known.is_alike(
                parameter, step, *present
            )
            if is_alike and known.storages == list(map(storage_id, present)):
                return arrays
        arrays = complete(state, parameter, bool(amsgrad), bits)
        if not is_dtensor(parameter):
            kinds = state_arrays(parameter.dtype, parameter.is_cpu, bool(amsgrad), bits)
            present = [array for array in arrays if array is not None]
            self._states[id(parameter)] = _Completed(
                (amsgrad, bits, session, *state),
                [*(kind.name if kind else _ABSENT for kind in kinds), "step"],
                likeness([parameter, state["step"], *present]),
                list(map(storage_id, present)),
            )
        return arrays


def _check_gradient(parameter: torch.Tensor, gradient: torch.Tensor) -> None:
    if gradient.layout is not torch.strided:
        raise TypeError("ebbtide.AdamW does not take sparse gradients: use torch.optim.SparseAdam")
    updater = updater_for(parameter)
    if not (updater.takes(local(parameter)) and updater.takes(local(gradient))):
        raise TypeError(
            "ebbtide.AdamW takes ordinary tensors on the CPU, a GPU or an NPU, in the plain "
            f"storage format, not this {type(parameter).__name__} on {parameter.device}"
        )
    if parameter.dtype not in DTYPE_CODES or gradient.dtype not in (parameter.dtype, torch.float32):
        raise TypeError(
            f"ebbtide.AdamW takes fp32, bf16 and fp16, not a {parameter.dtype} parameter with a "
            f"{gradient.dtype} gradient"
        )
    check_alike("the gradient", gradient, parameter)
