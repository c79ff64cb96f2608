"""Runs the step of one of PyTorch's optimizers on a few parameters at a time.

What is replaced is the innermost function of the class's `step`. So the hooks, a scheduler's
wrapper and a subclass's own code all run once, around it, and see every parameter.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _native
from .._base import torch_private
from .._base.compiled import untraced
from .._base.errors import StorageError
from .._base.ranks import local
from .._base.tensors import Activity, Role, tensors_in
from .._pager import recovery
from .._pager.pager import Pager

# Each updates a parameter from nothing but its gradient and its state. AdamW has Adam's step.
_SEPARABLE = (
    *("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "Muon"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam"),
)
_KINDS = tuple(getattr(torch.optim, name) for name in _SEPARABLE if hasattr(torch.optim, name))
# In tensors of a parameter's size: the most state, and the most scratch, that one of them makes.
_STATE_COUNT = _SCRATCH_COUNT = 3
# The parameters of a batch take at most this part of the room.
_BATCHES_IN_ROOM = 64

_Step = Callable[..., Any]


def has_stock_step(optimizer: Optimizer) -> bool:
    step = inspect.unwrap(type(optimizer).step)
    return any(step is found[1] for found in map(_cell_of_step, _KINDS) if found)


@functools.cache
def _cell_of_step(kind: Any) -> tuple[Any, _Step] | None:
    """Where the decorator of a class's `step` holds it. None if other code has replaced that."""
    stock = inspect.unwrap(kind.step)
    inner = inspect.unwrap(kind.step, stop=lambda outer: vars(outer).get("__wrapped__") is stock)
    cells = getattr(inner, "__closure__", None) or ()
    return next(((cell, stock) for cell in cells if cell.cell_contents is stock), None)


class StockSteps:
    def __init__(self, pager: Pager, undo: ExitStack) -> None:
        self._pager, self._memory = pager, pager.memory
        #: Chosen once, so that the batches repeat from step to step.
        self._batch_bytes: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        for kind in _KINDS:
            if found := _cell_of_step(kind):
                cell, stock = found
                undo.callback(setattr, cell, "cell_contents", stock)
                cell.cell_contents = self._replacement(kind, stock)

    def _replacement(self, kind: Any, stock: _Step) -> _Step:
        run = untraced(self._step)

        def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            if torch.compiler.is_compiling():
                return stock(optimizer, closure)
            return run(kind, stock, optimizer, closure)

        return step

    def _step(
        self, kind: Any, stock: _Step, optimizer: Optimizer, closure: Callable[[], Any] | None
    ) -> Any:
        if torch.is_grad_enabled() or not _is_separable(optimizer, kind):
            return stock(optimizer, closure)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._pager.is_resting:
            stock(optimizer)
            return loss
        # A stand-in, so that not even Ctrl-C can leave the optimizer with part of its groups.
        part = object.__new__(kind)
        vars(part).update(vars(optimizer), state=optimizer.state, defaults=optimizer.defaults)
        is_apart = not self._pager.is_in_pass()
        if is_apart:
            self._memory.begin(Activity.UPDATING)
        try:
            most_bytes = self._batch_bytes.setdefault(optimizer, self._room() // _BATCHES_IN_ROOM)
            for group in optimizer.param_groups:
                for batch in _batches(group, most_bytes):
                    part.param_groups = [batch]
                    self._update(stock, part, batch["params"])
        except StorageError as error:
            recovery.abandon_step(optimizer, error)
            raise
        finally:
            if is_apart:
                self._begin(Activity.IDLE)
        return loss

    @contextmanager
    def _going_on(self, operands: Sequence[object] = ()) -> Iterator[None]:
        """A step that stopped halfway could not be repeated, so only damage stops it."""
        try:
            yield
        except StorageError as error:
            if recovery.is_any_damaged(operands):
                raise
            self._pager.raise_later(error)

    def _begin(self, activity: Activity) -> None:
        with self._going_on():
            self._memory.begin(activity)

    def _room(self) -> int:
        return self._memory.call(_native.room_bytes)

    def _update(self, stock: _Step, part: Optimizer, parameters: list[torch.Tensor]) -> None:
        state = _state_of(part, parameters)
        with torch_private.no_torch_function():
            size_bytes = sum(local(parameter).nbytes for parameter in parameters)
            gradients = [parameter.grad for parameter in parameters]
            coming_bytes = (_SCRATCH_COUNT + (0 if state else _STATE_COUNT)) * size_bytes
            need_bytes = 2 * size_bytes + sum(array.nbytes for array in state) + coming_bytes
        if self._memory.serves_strays and need_bytes > self._room():
            self._update_unheld(stock, part)
        else:
            holds: list[object] = []
            try:
                with self._going_on([*parameters, *state, *gradients]):
                    self._hold(holds, [*parameters, *state], gradients, hasattr(part, "grad_scale"))
                    self._memory.make_room(coming_bytes)
                stock(part)
            finally:
                holds.clear()  # even while a traceback keeps this frame alive
        known = set(map(id, state))
        if made := [array for array in _state_of(part, parameters) if id(array) not in known]:
            with self._going_on():
                self._memory.adopt(made, Role.OPTIMIZER)

    def _hold(
        self,
        holds: list[object],
        written: Sequence[object],
        gradients: Sequence[object],
        unscales: bool,
    ) -> None:
        key = id(written[0])
        holds.append(self._pager.hold(gradients, write=unscales, key=key + 4))
        holds.append(self._pager.hold(written, write=True, key=key + 5))

    def _update_unheld(self, stock: _Step, part: Optimizer) -> None:
        """As the user's own code: slowly, but what does not fit may then stay on disk."""
        if self._pager.is_in_pass():
            stock(part)
            return
        self._begin(Activity.IDLE)
        stock(part)
        self._begin(Activity.UPDATING)


def _is_separable(optimizer: Optimizer, kind: Any) -> bool:
    own = getattr(optimizer, torch_private.GATHER_GROUP, None)
    return getattr(own, "__func__", own) is getattr(kind, torch_private.GATHER_GROUP, None)


def _state_of(optimizer: Optimizer, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    states = (optimizer.state.get(parameter, {}) for parameter in parameters)
    arrays = map(local, tensors_in(value for state in states for value in state.values()))
    return [array for array in arrays if array.layout is torch.strided]


def _batches(group: dict[str, Any], most_bytes: int) -> Iterator[dict[str, Any]]:
    """Copies of a group that share out the parameters with a gradient."""
    with torch_private.no_torch_function():
        parameters = [p for p in group["params"] if p.grad is not None]
        sizes = [local(parameter).nbytes for parameter in parameters]
        stored = [p for p in map(local, parameters) if torch_private.has_storage(p)]
        places = {(torch_private.storage_id(p), p.storage_offset()) for p in stored}
    is_free = group.get("foreach", False) is None and group.get("fused") is None
    if is_free and not torch_private.takes_list_operators(parameters):
        group = group | {"foreach": False}  # or a batch might choose kernels that round otherwise
    if len(places) < len(stored):  # list operators interleave two updates of the same memory
        most_bytes = sum(sizes)
    start = batch_bytes = 0
    for end, size_bytes in enumerate(sizes):
        if end > start and batch_bytes + size_bytes > most_bytes:
            yield group | {"params": parameters[start:end]}
            start, batch_bytes = end, 0
        batch_bytes += size_bytes
    if parameters:
        yield group | {"params": parameters[start:]}
