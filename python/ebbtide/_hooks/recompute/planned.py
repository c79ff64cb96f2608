"""Offers the scheduler what could be recomputed, and drops what it has chosen."""

import array
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ... import _native
from ..._base import torch_private
from ..._base.layers import is_known_code, runs_unknown_code
from ..._base.tensors import Layout, base_or_itself, is_dense, is_ordinary
from ..._pager import paging
from ..._pager.memory import Memory, Stored
from .call import call_recomputing
from .recipes import Narrow, Recipe, recipe_for
from .remade import Remade, run_unseen

_TIMINGS = 3
# What is compared in every step is made twice and read once more, and a device must be waited for.
_COMPARING_FACTOR = 2.5
_WAITING_NS = 200_000
# Beyond so many, the oldest are stored after all: something keeps them, or their sources.
_MOST_WAITING = 8


class PlannedRecomputation:
    """A key names one of the tensors that a module saves, or the rerun of a module."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._chosen: frozenset[int] = frozenset()
        self._offers = False
        #: Keys whose tensor has come out the same, and those whose tensor had to be stored.
        self._proven: set[int] = set()
        self._refused: set[int] = set()
        self._timings: dict[object, list[float]] = {}

    def begin_pass(self, model: nn.Module) -> "Drops | None":
        """For a forward pass of a step. None if nothing is to be offered or dropped."""
        keys, self._offers = self._memory.call(_native.choices)
        self._chosen = frozenset(array.array("Q", keys)) - self._refused
        if torch_private.is_transforming() or not (self._chosen or self._offers):
            return None
        return Drops(self, _is_all_known(model))

    @property
    def drops_any(self) -> bool:
        return bool(self._chosen)

    def call(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a module that the policy allows to be rerun."""
        if id(module) in self._chosen:
            return call_recomputing(module, forward, args, kwargs)
        if not self._offers:
            return forward(*args, **kwargs)
        first_point = self._memory.call(_native.next_point)
        result = forward(*args, **kwargs)
        inputs = filter(is_ordinary, torch_private.tree_leaves((args, kwargs)))
        kept_bytes = sum(tensor.nbytes for tensor in inputs)
        self._memory.call(_native.offer_rerun, id(module), first_point, kept_bytes)
        return result

    def _ns_per_byte(self, recipe: Recipe, tensor: torch.Tensor) -> float:
        timings = self._timings.setdefault(recipe.signature(), [])
        if len(timings) < _TIMINGS:
            with torch_private.no_torch_dispatch():
                ready = recipe.with_tensors()
            paging.make_room(recipe.scratch_bytes(Layout.of(tensor)) + tensor.nbytes)
            timings.append(_time_ns(lambda: run_unseen(ready), tensor.device) / tensor.nbytes)
        return min(timings)


class Drops:
    """Those of one forward pass."""

    def __init__(self, plan: PlannedRecomputation, is_all_known: bool) -> None:
        self._plan, self._memory, self._is_all_known = plan, plan._memory, is_all_known
        #: By their storage: those that still keep it, each with its key and its layer.
        self._waiting: dict[int, tuple[Remade, int, int]] = {}

    def drop(self, tensor: torch.Tensor, key: int, layer: int) -> Stored | None:
        """In place of storing an ordinary tensor, if the plan says so."""
        if not (key in self._plan._chosen or self._waiting) or not torch_private.has_storage(
            tensor
        ):
            return None
        name = torch_private.storage_id(tensor)
        if name in self._waiting and torch_private.version(tensor):
            self._store(name)
        if name not in self._waiting:
            found = self._recipe(tensor) if key in self._plan._chosen else None
            if found is None:
                return None
            base, recipe = found
            if narrow := recipe.narrow:  # which is saved in its place, and so under its name
                recipe = recipe._replace(inputs=(self._keep(narrow, layer),))
            self._waiting[name] = Remade(base, recipe), key, layer
            if narrow:
                return self._waiting[name][0]
        if not self._memory.is_resting:
            self._memory.call(_native.skip_save)
        return self._waiting[name][0]

    def _keep(self, narrow: Narrow, layer: int) -> Narrow:
        memory = self._memory
        memory.make_room(narrow.layout.size_bytes)
        with torch_private.no_torch_dispatch():
            tensor = narrow.fetch()
        if memory.is_resting or not memory.is_movable(tensor):
            return narrow._replace(fetch=lambda: tensor)
        stored = memory.store(tensor, offload=False, layer=layer)
        return narrow._replace(fetch=functools.partial(stored.fetch, Layout.of(tensor)))

    def offer(self, tensor: torch.Tensor, stored: Stored, key: int) -> None:
        plan = self._plan
        if not (plan._offers and stored.handle and key not in plan._refused):
            return
        if found := self._recipe(tensor):
            base, recipe = found
            cost_ns = plan._ns_per_byte(recipe, base) * base.nbytes
            if not self._is_all_known:
                cost_ns = _COMPARING_FACTOR * cost_ns + _WAITING_NS * (not base.is_cpu)
            handles = (source.handle for source in recipe.sources())
            kept_bytes = recipe.narrow.layout.size_bytes if recipe.narrow else 0
            cost_ns *= 2 if kept_bytes else 1  # there and back
            offer = key, math.ceil(cost_ns), recipe.scratch_bytes(Layout.of(base)), kept_bytes
            self._memory.call(_native.offer_operator, *offer, stored.handle, *handles)

    def _recipe(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Recipe] | None:
        base = base_or_itself(tensor)
        recipe = recipe_for(base) if type(base) is torch.Tensor else None
        if recipe is None or base.is_complex() or not (is_ordinary(base) and is_dense(base)):
            return None
        storage = base.untyped_storage()
        is_on_it = torch_private.implementation(storage) == torch_private.storage_id(tensor)
        return (base, recipe) if is_on_it and base.nbytes == storage.nbytes() else None

    def settle(self, *, for_good: bool = False) -> None:
        """Drop what has become final. The libraries' own code is taken to write alike each time."""
        if not self._waiting:
            return
        plan = self._plan
        with torch_private.no_torch_function():
            for name, (remade, key, _) in list(self._waiting.items()):
                if not remade.is_final():
                    if for_good or len(self._waiting) > _MOST_WAITING:
                        self._store(name)
                elif (self._is_all_known and key in plan._proven) or remade.comes_out_the_same():
                    plan._proven.add(key)
                    remade.storage = None
                    del self._waiting[name]
                else:
                    self._store(name)

    def _store(self, name: int) -> None:
        remade, key, layer = self._waiting.pop(name)
        self._plan._refused.add(key)
        tensor, memory = remade.as_tensor(), self._memory
        can_store = memory.is_movable(tensor) and not memory.is_resting
        remade.give_up(memory.store(tensor, offload=False, layer=layer) if can_store else None)


def _is_all_known(model: nn.Module) -> bool:
    hooks = (hook for table in torch_private.GLOBAL_FORWARD_HOOKS for hook in table.values())
    is_plain = not torch_private.has_modes() and all(map(is_known_code, hooks))
    return is_plain and not any(map(runs_unknown_code, model.modules()))


def _time_ns(work: Callable[[], object], device: torch.device) -> float:
    if device.type == "cpu":
        start_ns = time.perf_counter_ns()
        work()
        return time.perf_counter_ns() - start_ns
    start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return 1e6 * start.elapsed_time(end)
