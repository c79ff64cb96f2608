"""The state that a forward starts from, and the way back to it for a second run."""

import collections
import copyreg
import functools
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import is_
from typing import Any

import torch
from torch import nn

from ..._base import torch_private
from ..._base.ranks import is_dtensor
from ..._base.tensors import SMALLEST_BLOCK_BYTES, flat, is_dense, is_ordinary, place_of
from ..._pager import paging
from ..parallel import is_fully_sharded

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_CONTAINERS = (dict, list, set, collections.deque)
_PLAIN_CONTAINERS = frozenset({dict, collections.OrderedDict, list, set})
_THREAD_PACKAGES = ("_thread", "threading", "_queue", "queue", "multiprocessing", "concurrent")
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_LARGEST_ARRAY_BYTES = 1 << 20


class _Setting:
    """A value that is read and written through two functions."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self._read, self._write, self._start = read, write, read()

    def has_changed(self) -> bool:
        return bool(self._read() != self._start)

    def rewind(self, undo: ExitStack) -> None:
        undo.callback(self._write, self._read())
        self._write(self._start)


class _Contents:
    """What a container holds. An object's attributes are such a container too."""

    def __init__(self, container: Any, *, exact: bool = False) -> None:
        self._container = container
        self._start = self._read()
        if not exact and any(isinstance(item, torch.Tensor) for item in self._start):
            self._start = list(map(_without_graph, self._start))

    def restore(self) -> None:
        self._write(self._start)

    def rewind(self, undo: ExitStack) -> None:
        undo.callback(self._write, self._read())
        self.restore()

    def _read(self) -> list[Any]:
        values = self._container.values() if isinstance(self._container, dict) else ()
        return [*self._container, *values]

    def _write(self, items: list[Any]) -> None:
        container, present = self._container, self._read()
        if len(present) == len(items) and all(map(is_, present, items)):
            return
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(items, items[len(items) // 2 :], strict=False):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(items)


class _Empties:
    """Containers that were empty, as a module's many tables of hooks mostly are."""

    def __init__(self) -> None:
        self.containers: list[Any] = []

    def rewind(self, undo: ExitStack) -> None:
        for container in filter(None, self.containers):
            undo.callback(_Contents(container, exact=True).restore)
        undo.callback(self._clear)
        self._clear()

    def _clear(self) -> None:
        for container in filter(None, self.containers):
            container.clear()


def _without_graph(value: object) -> object:
    """Or a module that keeps its last result would chain each call's graph to the one before."""
    if isinstance(value, torch.Tensor) and value.grad_fn is not None:
        return value.detach().requires_grad_()
    return value


class _Elements:
    """A tensor's elements. Batch norm and `.data` change them without counting a version."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._alias = tensor, tensor.detach()
        self._start: torch.Tensor | None = self._copy()

    def forget_if_constant(self) -> None:
        """A large constant, such as a mask or a quantized weight, is not worth a copy."""
        if self._alias.nbytes >= SMALLEST_BLOCK_BYTES and (
            not self._alias.is_cpu or self._holds(self._start)
        ):
            self._start = None

    def rewind(self, undo: ExitStack) -> None:
        undo.enter_context(torch_private.keeping_version(self._tensor))
        undo.callback(self._bind, self._tensor.detach())
        self._bind(self._alias)
        # A device was not asked whether the first run wrote, so there the second one may.
        if self._start is not None or not self._alias.is_cpu:
            undo.callback(self._write, self._copy())
        if self._start is not None:
            self._write(self._start)

    def _held(self, *, write: bool = False) -> AbstractContextManager[None]:
        is_paged = paging.pager and paging.pager.memory.is_movable(self._alias)
        return paging.resident(self._alias, write=write) if is_paged else nullcontext()

    def _copy(self) -> torch.Tensor:
        with self._held():
            return self._alias.clone()

    def _holds(self, elements: torch.Tensor | None) -> bool:
        with self._held():
            own = flat(self._alias).view(torch.uint8)
            return elements is not None and torch.equal(own, flat(elements).view(torch.uint8))

    def _write(self, elements: torch.Tensor) -> None:
        if not (self._alias.is_cpu and self._holds(elements)):
            with self._held(write=True):
                self._alias.copy_(elements)

    def _bind(self, alias: torch.Tensor) -> None:
        if place_of(self._tensor) != place_of(alias):
            self._tensor.data = alias


class Snapshot:
    """All that can be reached from `roots`, and the process's generators and kernel choices.

    Attributes:
        modules: Those that were reached.
        storages: Those of the tensors that were reached.
        obstacle: Why the state cannot be put back, if it cannot.
        communicates: Whether other ranks seem to take part in the forward.
    """

    def __init__(self, roots: Iterable[object], devices: Iterable[torch.device]) -> None:
        self.modules: list[nn.Module] = []
        self.storages: set[int] = set()
        self.obstacle: str | None = None
        self.communicates = False
        empties = _Empties()
        self._parts: list[_Setting | _Contents | _Empties] = [empties, *_torch_settings(devices)]
        self._shared_generators = list(_shared_generators())
        self._fully_sharded: set[nn.Module] = set()
        self._elements: list[_Elements] = []
        self._uncopied: list[tuple[torch.Tensor, object]] = []
        seen: dict[int, object] = {}
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            if type(value) in _PLAIN_CONTAINERS and not value:
                empties.containers.append(value)
            elif type(value) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._record(value)

    def settle(self) -> None:
        """After the first run: finds out what that changed, and lets go of needless copies."""
        for tensor, state in self._uncopied:
            if _state_of(tensor) != state:
                self.obstacle = "it changes a weight or a large tensor in place"
        for elements in self._elements:
            elements.forget_if_constant()
        drawn_from = [each for each in self._shared_generators if each.has_changed()]
        if drawn_from and threading.active_count() > 1:
            self.obstacle = "another thread may draw from the same random generator"
        self._parts += drawn_from
        self._uncopied, self._shared_generators = [], []

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Inside, the state is the snapshot's. Afterwards it is as it was before the block."""
        with ExitStack() as undo:
            for part in (*self._parts, *self._elements):
                part.rewind(undo)
            yield

    def _record(self, value: Any) -> Iterable[object]:
        """Returns what `value` leads to."""
        if isinstance(value, _CONTAINERS):
            self._parts.append(_Contents(value))
            inside = [*value.values()] if isinstance(value, dict) else [*value]
            is_builtin = type(value).__module__ in ("builtins", "collections")
            return inside if is_builtin else [*inside, getattr(value, "__dict__", None)]
        if isinstance(value, tuple):
            return value
        if isinstance(value, nn.Module):
            return self._record_module(value)
        if isinstance(value, types.MethodType | types.BuiltinMethodType):
            return [value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, torch.Tensor):
            self._record_tensor(value)
        elif setting := _own_setting(value):
            self._parts.append(setting)
        else:
            return self._record_object(value)
        return ()

    def _record_module(self, module: nn.Module) -> Iterable[object]:
        self.modules.append(module)
        self.communicates |= isinstance(module, nn.SyncBatchNorm)
        self._parts.append(_Contents(vars(module)))
        self.communicates |= any(map(is_dtensor, torch_private.parameters(module).values()))
        if is_fully_sharded(module):
            self._fully_sharded.update(module.modules())
        if module not in self._fully_sharded:
            return vars(module).values()
        # FSDP exchanges shards for whole weights by itself, and keeps track of which are in place.
        self.communicates = True
        return [
            value
            for value in vars(module).values()
            if value is not torch_private.parameters(module)
        ]

    def _record_tensor(self, tensor: torch.Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            self.obstacle = "its weights are not made yet"
        if not is_ordinary(tensor) or tensor.is_inference():
            return
        self.storages.add(torch_private.storage_id(tensor))
        is_weight, is_small = isinstance(tensor, nn.Parameter), tensor.nbytes < SMALLEST_BLOCK_BYTES
        if is_weight:
            self._parts.append(_Setting(lambda: tensor.requires_grad, tensor.requires_grad_))
        may_copy = tensor.is_leaf and is_dense(tensor) and (is_small or not is_weight)
        if may_copy:
            self._elements.append(_Elements(tensor))
        if not may_copy or not (is_small or tensor.is_cpu):
            self._uncopied.append((tensor, _state_of(tensor)))

    def _record_object(self, value: object) -> Iterable[object]:
        kind = type(value)
        package = kind.__module__.partition(".")[0]
        self.communicates |= package == "torch" and kind.__name__.startswith("ProcessGroup")
        if isinstance(value, Iterator) or package in _THREAD_PACKAGES:
            self.obstacle = f"it holds a {kind.__name__}, which cannot be put back"
            return ()
        is_plumbing = package in sys.stdlib_module_names or package in ("torch", "numpy")
        is_plumbing |= kind.__module__.startswith("ebbtide._") or isinstance(value, type)
        if is_plumbing and kind.__name__ not in ("SimpleNamespace", "Namespace"):
            return ()
        if copyreg._slotnames(kind):  # type: ignore[attr-defined]
            self.obstacle = f"it holds a {kind.__name__}, which has slots"
        return [getattr(value, "__dict__", None)]


def _state_of(tensor: torch.Tensor) -> object:
    """On a GPU, a weight that leaves and comes back has another storage, and is the same."""
    storage = torch_private.storage_id(tensor)
    return torch_private.version(tensor), paging.wandering.get(storage, storage)


def _own_setting(value: Any) -> _Setting | None:
    """For the objects that keep their state out of sight."""
    if isinstance(value, torch.Generator):
        return _Setting(value.get_state, value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _Setting(value.getstate, value.setstate)
    numpy = sys.modules.get("numpy")
    if numpy is None or not type(value).__module__.startswith("numpy"):
        return None
    if isinstance(value, numpy.ndarray):
        is_state = value.flags.writeable and value.nbytes <= _LARGEST_ARRAY_BYTES
        return _Setting(value.copy, functools.partial(numpy.copyto, value)) if is_state else None
    if isinstance(value, numpy.random.RandomState):
        return _Setting(lambda: _listed(value.get_state()), value.set_state)
    if isinstance(value, numpy.random.Generator):
        bits = value.bit_generator
        return _Setting(lambda: bits.state, functools.partial(setattr, bits, "state"))
    return None


def _listed(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """NumPy's state in a form that `==` can compare."""
    return (state[0], state[1].tolist(), *state[2:])


def _shared_generators() -> Iterator[_Setting]:
    yield _Setting(random.getstate, random.setstate)
    if numpy_random := sys.modules.get("numpy.random"):
        yield _Setting(lambda: _listed(numpy_random.get_state()), numpy_random.set_state)


def _torch_settings(devices: Iterable[torch.device]) -> Iterator[_Setting]:
    yield _Setting(torch.get_rng_state, torch.set_rng_state)
    yield _Setting(torch.get_default_dtype, torch.set_default_dtype)
    for kernel in _ATTENTION_KERNELS:
        names = f"{kernel}_sdp_enabled", f"enable_{kernel}_sdp"
        yield _Setting(*(getattr(torch.backends.cuda, name) for name in names))
    for device in devices:
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            read, write = backend.get_rng_state, backend.set_rng_state
            yield _Setting(functools.partial(read, device), functools.partial(write, device=device))
