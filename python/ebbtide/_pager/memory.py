"""What the hooks need of the memory in which a model computes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeGuard, TypeVar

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
    #: Whether code can use an evicted tensor a part at a time, with no hold.
    serves_strays: bool
    #: Whether autograd runs backward on a thread of its own.
    has_backward_thread: bool
    #: The step under way needs no hooks: all weights are in place, and nothing else is paged.
    is_resting: bool
    #: What the last check-in of this step has answered.
    vigil: Vigil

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

    def adopt(
        self, tensors: Iterable[object], role: Role, *, may_change_device: bool = True
    ) -> None:
        """Declare tensors, or those that they wrap, moving them in from wherever they are, with
        their ties."""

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
        """At the start of a forward pass, and in both passes for as long as the result asks."""

    def wake(self) -> None:
        """End the rest, if there is one."""

    def end_step(self) -> None: ...

    def hold(self, tensors: Sequence[torch.Tensor], *, key: int, write: bool) -> object:
        """Keep what these movable tensors span in place, for as long as the result lives."""

    def store(self, tensor: torch.Tensor, *, offload: bool, layer: int) -> Stored:
        """Keep a movable tensor for backward. It may be a declared one."""

    def expect_writes(self, tensor: torch.Tensor) -> None:
        """If this fetched tensor is an activation, it may be written to before it is dropped."""

    def gradient_ready(self, gradient: torch.Tensor, key: int) -> None:
        """Backward has accumulated this movable gradient."""

    def report(self) -> Report: ...

    def last_step(self) -> dict[str, Any]:
        """The trace of the last whole step, as plain data."""

    def close(self) -> None:
        """Bring tensors back, and give up the budget."""
