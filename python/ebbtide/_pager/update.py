"""What the optimizer needs of a kind of device, and the arrays that an update works on."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from .._base.tensors import Layout, dense_strides


class Update(Protocol):
    """An update of parameters, announced and not yet made. It keeps its arrays alive."""

    @property
    def storage_keys(self) -> Sequence[int]:
        """Of all that it reads or writes."""

    @property
    def storages(self) -> Sequence[torch.UntypedStorage]:
        """The same, until it has run."""

    def run(self) -> None:
        """Another call goes on where this one failed, or does nothing if it did not."""


class Scaling(Update, Protocol):
    """The same for a gradient's multiplication. It keeps the memory alive, but not the tensor."""

    factor: float
    has_begun: bool


class UpdateOptions(NamedTuple):
    """ebb_adamw_options"""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    gradient_scale: float
    step: int
    maximize: bool


#: EBB_STATE_GROUP
STATE_GROUP = 32


class StateArray(NamedTuple):
    """An entry of a parameter's state."""

    name: str
    dtype: torch.dtype
    #: It has so many elements for each group of the parameter's. With 0, it is laid out like those.
    per_group: int = 0

    def length(self, count: int) -> int:
        """For so many of the parameter's elements."""
        return -(-count // STATE_GROUP) * self.per_group if self.per_group else count

    def layout(self, parameter: torch.Tensor) -> Layout:
        if self.per_group:
            return Layout(self.dtype, (self.length(parameter.numel()),), (1,))
        return Layout(self.dtype, parameter.shape, dense_strides(parameter))


# As in ebb_adamw_arrays
EXP_AVG = StateArray("exp_avg", torch.float32)
EXP_AVG_SQ = StateArray("exp_avg_sq", torch.float32)
MAX_EXP_AVG_SQ = StateArray("max_exp_avg_sq", torch.float32)
MASTER = StateArray("master", torch.float32)
MASTER_LOW = StateArray("master_low", torch.int16)
MASTER_TIES = StateArray("master_ties", torch.uint8, 1)
EXP_AVG_CODES = StateArray("exp_avg_codes", torch.int8)
EXP_AVG_SQ_CODES = StateArray("exp_avg_sq_codes", torch.uint8)
SCALES = StateArray("moment_scales", torch.float32, 2)


@functools.cache
def state_arrays(
    dtype: torch.dtype, on_cpu: bool, amsgrad: bool, bits: int
) -> tuple[StateArray | None, ...]:
    """In the order of ebb_adamw_array. A device needs several more passes for a packed master
    weight, so there it is packed only where the moments are."""
    has_codes = bits == 8
    has_low = dtype is torch.bfloat16 and (on_cpu or has_codes)
    return (
        *((EXP_AVG_CODES, EXP_AVG_SQ_CODES) if has_codes else (EXP_AVG, EXP_AVG_SQ)),
        MAX_EXP_AVG_SQ if amsgrad else None,
        None if dtype is torch.float32 else MASTER_LOW if has_low else MASTER,
        MASTER_TIES if has_low and on_cpu else None,
        SCALES if has_codes else None,
    )


#: ebb_adamw_array: a parameter, its gradient and its state, with None for what it lacks.
Arrays = Sequence[Any]


class Task(NamedTuple):
    """One parameter's update, as its updater has translated it."""

    #: Tasks with the same venue can be announced together.
    venue: object
    arguments: Any
    #: What keeps the memory alive.
    holders: Sequence[Any]
    #: A parameter that is not dense, and the copy that the task works on.
    copy_back: tuple[torch.Tensor, torch.Tensor] | None


class Updater(Protocol):
    """AdamW's arithmetic on one kind of device, with or without a session."""

    def takes(self, tensor: torch.Tensor) -> bool:
        """Whether this is an ordinary tensor on that kind of device."""

    def sum_squares(self, gradients: Sequence[torch.Tensor]) -> float:
        """The same bits wherever the gradients are."""

    def state_array(
        self, kind: StateArray, parameter: torch.Tensor, given: torch.Tensor | None
    ) -> torch.Tensor:
        """`given` in the kind's type, placed and laid out as updates need it, and itself if it is
        so already. Zeros for None."""

    def scaling(self, gradient: torch.Tensor, factor: float) -> Scaling:
        """Announce a multiplication in place, to the bits that an update with this `gradient_scale`
        works with. Changes no tensor."""

    def joint_scaling(self, gradients: Sequence[torch.Tensor], factor: float) -> Update | None:
        """The same for all at once, if that is cheaper and none of them could wait."""

    def task(self, key: int, options: UpdateOptions, arrays: Arrays) -> Task:
        """Changes no tensor."""

    def announce(self, tasks: Sequence[Task]) -> Update:
        """For tasks of one venue, whose parameters share no memory. Changes no tensor."""
