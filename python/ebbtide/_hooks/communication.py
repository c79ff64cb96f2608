"""Keeps the arguments of `torch.distributed` in memory until their operation has completed.

gloo receives straight into a tensor, by system calls on threads of its own, and those would fail
while the tensor is being moved.
"""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .._base import torch_private
from .._base.compiled import untraced
from .._base.tensors import tensors_in
from .._pager.pager import Pager

# Functional collectives end in these too. Each writes to its first argument.
_COLLECTIVES = (
    *torch_private.FLAT_COLLECTIVES,
    "allgather_",
    "allgather_coalesced_",
    "allgather_into_tensor_coalesced_",
    "allreduce_",
    "allreduce_coalesced_",
    "alltoall_",
    "alltoall_base_",
    "broadcast_",
    "gather_",
    "gather_into_tensor_",
    "reduce_",
    "reduce_scatter_",
    "reduce_scatter_tensor_coalesced_",
    "scatter_",
)
# These count as completed only once the user has waited for them.
_RECEIVES = ("recv_", "recv_any_source_")

_POLL_SECONDS = 0.002
# Another rank may join an operation only after this one has gone on.
_PATIENCE_SECONDS = 5.0


@dataclass(slots=True)
class _Operation:
    work: Any
    holds: list[object]
    worth_waiting_for: bool


class _UnderWay:
    """Not every kind of work can call back, so a thread looks for as long as there is any."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._operations: list[_Operation] = []
        self._watched = False

    def add(self, operation: _Operation) -> None:
        with self._lock:
            self._operations.append(operation)
            if not self._watched:
                threading.Thread(target=self._watch, name="ebbtide-holds", daemon=True).start()
                self._watched = True

    def make_way(self) -> None:
        """Where memory is short, wait for earlier operations to give theirs back."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while any(each.worth_waiting_for for each in self._let_go()) and _native.is_crowded():
            if time.monotonic() > deadline:
                for operation in self._operations:
                    operation.worth_waiting_for = False
            time.sleep(_POLL_SECONDS / 10)

    def clear(self) -> None:
        self._operations = []  # with no lock, which a forked child might never get

    def _let_go(self) -> list[_Operation]:
        with self._lock:
            self._operations = [each for each in self._operations if not each.work.is_completed()]
            return self._operations

    def _watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                if not self._let_go():
                    self._watched = False
                    return


def hold_for_collectives(pager: Pager, undo: ExitStack) -> None:
    """Have each operation hold its arguments, where the memory traps writes to notice them."""
    if dist.is_available() and pager.memory.notices_writes:
        under_way = _UnderWay()
        undo.callback(under_way.clear)
        found = (getattr(torch.ops.c10d, name, None) for name in _COLLECTIVES + _RECEIVES)
        operators = [packet.default for packet in found if packet is not None]
        _intercept(operators, functools.partial(_start, pager, under_way), undo)


def _start(
    pager: Pager, under_way: _UnderWay, operator: Any, run: Any, *args: Any, **kwargs: Any
) -> Any:
    first, others = (
        list(filter(pager.memory.is_movable, tensors_in(part))) for part in (args[:1], args[1:])
    )
    if not (first or others):
        return run(*args, **kwargs)
    under_way.make_way()
    holds = [
        pager.hold(tensors, write=write, key=id(operator))
        for tensors, write in ((first, True), (others, False))
        if tensors
    ]
    try:
        result = run(*args, **kwargs)
        work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        if work is not None and _is_asynchronous(operator, args):
            under_way.add(
                _Operation(
                    work, holds.copy(), torch_private.operator_name(operator) in _COLLECTIVES
                )
            )
        elif work is not None:
            work.wait()
        return result
    finally:
        holds.clear()  # even while a traceback keeps this frame alive


def _is_asynchronous(operator: Any, args: tuple[Any, ...]) -> bool:
    names = (argument.name for argument in torch_private.schema(operator).arguments)
    return bool(dict(zip(names, args, strict=False)).get("async_op", True))


def _intercept(operators: Sequence[Any], kernel: Callable[..., Any], undo: ExitStack) -> None:
    """Until `undo`, each calls `kernel` with itself, its real kernel, and its arguments."""

    def enter(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(operator.redispatch, keys.remove(torch_private.BACKEND_SELECT))
        return kernel(operator, run, *args, **kwargs)

    library = torch.library.Library(operators[0].namespace, "IMPL")
    undo.callback(torch_private.destroy_library, library)
    for operator in operators:
        entry = untraced(functools.partial(enter, operator))
        # The last stop before the real kernel, and one that these operators leave vacant.
        library.impl(operator, entry, "BackendSelect", with_keyset=True)
