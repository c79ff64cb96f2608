"""What the hooks and the optimizer need of the memory in which a model computes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard, TypeVar

import torch

from .._base.tensors import Activity, Layout, Role, Vigil
from .._trace.report import Report
from .policy import Policy

_Result = TypeVar("_Result")


class Stored(Protocol):
    """A storage that autograd has saved. Dropping this forgets it."""

    @property
    def handle(self) -> object:
        """The scheduler's, if it has one."""

    def fetch(self, layout: Layout) -> torch.Tensor:
        """A view of the storage, which stays in place for as long as it is used."""


class Wandering(Protocol):
    """Bytes that get another storage each time that they move, as they do on a device."""

    storage: torch.UntypedStorage

    def discard(self, offset_bytes: int, size_bytes: int) -> None:
        """These are about to be overwritten, so nothing of theirs is read back from disk."""

    def is_damaged(self) -> bool: ...


class Memory(Protocol):
    """Where a model computes, in terms of tensors. A `key` is the same in every step."""

    #: Whether a write to a tensor that is held for reading is noticed, whoever makes it.
    notices_writes: bool
    #: Whether autograd runs backward on a thread of its own.
    has_backward_thread: bool
    #: The step under way needs no hooks: all weights are in place, and nothing else is paged.
    is_resting: bool

    def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Call one of the native functions that take either memory first."""

    def check_model(self, model: torch.nn.Module) -> None:
        """Raise Error if this model cannot be attached."""

    def set_policy(self, policy: Policy) -> None: ...

    def is_movable(self, value: object) -> TypeGuard[torch.Tensor]:
        """Whether this is a tensor of this memory, and large enough to be paged."""

    def storage_key(self, value: object) -> int | None:
        """The same for tensors that share memory. None unless it is a tensor of this memory."""

    def is_sole_holder(self, tensor: torch.Tensor) -> bool:
        """Whether this tensor can be paged, and nothing but it leads to its memory."""

    def withhold_address(self, tensor: torch.Tensor, withheld: bool) -> None:
        """Have PyTorch raise when it is asked for the address of this sole holder's memory."""

    def blank(self, layout: Layout, *, as_state: bool) -> torch.Tensor | None:
        """Zeros on the CPU that take no memory until they are held, or None if they are too few."""

    def blank_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        """Zeros like this dense gradient, which need not take memory yet."""

    def declare(self, tensor: torch.Tensor, role: Role, key: int) -> bool:
        """Let a live tensor leave. False if it cannot, because its memory is someone else's."""

    def adopt(self, tensors: Iterable[object], role: Role) -> None:
        """Declare tensors, moving them in from wherever they are, with their ties."""

    def move_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Have the optimizer's state follow the parameters that `adopt` has moved."""

    def vacate(self) -> None:
        """Make room for code that allocates tensors without hooks."""

    def expect_unmovable(self, size_bytes: int) -> None:
        """Until the next `begin`, what is allocated stays in place for good. Make room for it."""

    def make_room(self, size_bytes: int) -> None:
        """For an allocation that no trace may have foreseen."""

    def keep(self, tensors: Iterable[object]) -> None:
        """These tensors are used unannounced: have them in place for good."""

    def begin(self, activity: Activity, claim: bool = False) -> None:
        """Say what this thread does next. With `claim` it becomes the model thread."""

    def check_in(self, key: int, *, begins_pass: bool) -> Vigil:
        """At the start of a forward pass, and within it for as long as the result asks for that."""

    def wake(self) -> None:
        """End the rest, if there is one."""

    def end_step(self) -> None: ...

    def hold(self, tensors: Sequence[torch.Tensor], *, key: int, write: bool) -> object:
        """Keep what these movable tensors span in place, for as long as the result lives."""

    def store(self, tensor: torch.Tensor, *, offload: bool, layer: int) -> Stored:
        """Keep a movable tensor for backward. It may be a declared one."""

    def gradient_ready(self, gradient: torch.Tensor, key: int) -> None:
        """Backward has accumulated this movable gradient."""

    def page_gradient_of(self, unpacked: torch.Tensor) -> None:
        """The running node, of a graph that a backward pass made, has unpacked this tensor."""

    def report(self) -> Report: ...

    def last_step(self) -> dict[str, Any]:
        """The trace of the last whole step, as plain data."""

    def close(self) -> None:
        """Bring tensors back, and give up the budget."""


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


class StateArray(NamedTuple):
    """An entry of a parameter's state. It is laid out as the parameter is."""

    name: str
    dtype: torch.dtype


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

    def is_usual_state(self, array: Any, parameter: torch.Tensor) -> bool:
        """A quick test, which may miss, that a contiguous array is placed as updates need it."""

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
