"""One call of a recomputed module: its first run, and the second that refills what was saved.

The first run holds on to what it saves until it ends. Only then is it known whether a second run
can start from the same state. If not, the tensors are stored as they would be with no policy.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from ..._base import torch_private
from ..._base.errors import Error
from ..._base.layers import home_of, is_known_code, runs_unknown_code
from ..._base.ranks import local
from ..._base.tensors import is_dense, is_ordinary, is_weight
from ..._base.torch_private import storage_id
from ..._pager import paging
from ..saved import check_version
from .fingerprint import Fingerprint
from .snapshot import Snapshot

_ADVICE = "Leave it out of recompute_layers or recompute_modules"

#: Gives back a tensor that the outer hooks store.
_Kept = Callable[[], torch.Tensor]


class _Outer(NamedTuple):
    """The saved-tensor hooks around the call: the session's, or the user's."""

    pack: Callable[[torch.Tensor], Any]
    unpack: Callable[[Any], torch.Tensor]

    def keep(self, tensor: torch.Tensor) -> _Kept:
        return functools.partial(self.unpack, self.pack(tensor))


class _Dropped:
    """A tensor that the second run makes again, unless it is `kept` after all."""

    def __init__(self, call: "_Call", tensor: torch.Tensor) -> None:
        self.call: _Call | None = call
        self.kept: _Kept | None = None
        self.tensor: torch.Tensor | None = tensor
        self.version = torch_private.version(tensor)

    def get(self) -> torch.Tensor:
        if self.kept is not None:
            return self.kept()
        if self.tensor is None and self.call is not None:
            self.call.run_again()
        tensor = self.tensor
        assert tensor is not None
        check_version(tensor, self.version, tensor.shape)
        if self.call is not None and self.call.has_ended:
            self.tensor = None  # even if the graph is retained
        return tensor


class _Input(NamedTuple):
    kept: _Kept
    requires_grad: bool

    def get(self) -> torch.Tensor:
        return self.kept().detach().requires_grad_(self.requires_grad)


class _Run:
    """What one run saved, in a form in which it can be compared with another."""

    def __init__(self) -> None:
        self.layouts: list[object] = []
        self.fingerprint = Fingerprint()
        self.made: list[torch.Tensor] = []
        self.kept_storages: set[int] = set()
        self._comparable: list[bool] = []
        self._skipped = 0

    @property
    def needs_result(self) -> bool:
        """What cannot be compared itself is judged by its effect on the result."""
        return not all(self._comparable[self._skipped :])

    def note_kept(self, tensor: torch.Tensor) -> None:
        self.layouts.append(None)
        if is_ordinary(part := local(tensor)):
            self.kept_storages.add(storage_id(part))
            if part.is_cpu and is_weight(part):  # a forward may write to its `.data`
                self.fingerprint.add(part, only_start=True)

    def note_made(self, tensor: torch.Tensor) -> torch.Tensor:
        self.layouts.append((tensor.shape, tensor.dtype, tensor.device))
        self.made.append(tensor.detach())
        # Kernels may leave parts of their statistics, noise and workspaces unwritten.
        is_index = tensor.dtype in (torch.bool, torch.int64) and tensor.dim() > 0
        self._comparable.append(tensor.requires_grad or is_index)
        return self.made[-1]

    def judge_by_the_last(self) -> None:
        """For the libraries' own layers on a GPU, where each comparison costs several launches.
        What they save last has been computed from the rest."""
        if not self.made[-1].is_cpu and self._comparable[-1]:
            self._skipped = len(self.made) - 1

    def finish(self, result: object, *, like: "_Run | None" = None) -> None:
        first = like or self
        compared = itertools.compress(
            self.made[first._skipped :], first._comparable[first._skipped :]
        )
        results = torch_private.tree_leaves(result) if first.needs_result else []
        for tensor in filter(is_ordinary, map(local, (*compared, *results))):
            self.fingerprint.add(tensor)


class _Complete(Exception):
    """The second run has made all that backward needs."""


def call_recomputing(
    module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    outer = _outer_hooks()
    if outer is None:
        return forward(*args, **kwargs)
    return _Call(module, forward, outer).run_first(args, kwargs)


def _outer_hooks() -> _Outer | None:
    """None where nothing is saved, or where a second run would be of no use or impossible."""
    if not torch.is_grad_enabled() or torch_private.is_transforming():
        return None
    hooks = torch_private.top_saving_hooks(False)
    if hooks is None or home_of(hooks[0]) in (__name__, "torch.utils.checkpoint"):
        return None
    return _Outer(*hooks)


class _Call:
    def __init__(self, module: nn.Module, forward: Callable[..., Any], outer: _Outer) -> None:
        self._module, self._forward, self._outer = module, forward, outer
        self.has_ended = False
        #: For each tensor that was saved, in order. None for one that was kept at once.
        self._dropped: list[weakref.ref[_Dropped] | None] = []

    def _hooks(self, pack: Any, unpack: Callable[[Any], torch.Tensor]) -> saved_tensors_hooks:
        # Marks on the outer hook tell PyTorch how to treat it, and so also what stands in for it.
        vars(pack).update(getattr(self._outer.pack, "__dict__", {}))
        return saved_tensors_hooks(pack, unpack)

    # The first run

    def run_first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, self._structure = torch_private.tree_flatten((args, kwargs))
        inputs = {id(leaf): leaf for leaf in leaves if _is_input(leaf)}
        others = [leaf for leaf in leaves if id(leaf) not in inputs]
        devices = {tensor.device for tensor in (*inputs.values(), *self._module.parameters())}
        self._autocasts = _autocasts({"cpu", *(device.type for device in devices)})
        self._snapshot = Snapshot([self._module, self._forward, *others], devices)
        if obstacle := self._snapshot.obstacle or self._obstacle_in(list(inputs.values())):
            self._check_alone(obstacle)
            return self._forward(*args, **kwargs)

        versions = [torch_private.version(tensor) for tensor in inputs.values()]
        old = self._snapshot.storages | {storage_id(local(each)) for each in inputs.values()}
        self._first = _Run()
        # Code that is cut short would not put back what it has changed for the length of the call.
        self._may_stop_early = not any(map(runs_unknown_code, self._snapshot.modules))
        with self._hooks(functools.partial(self._pack_first, old), self._unpack_first):
            result = self._forward(*args, **kwargs)

        self._snapshot.settle()
        obstacle = self._snapshot.obstacle
        if versions != [torch_private.version(tensor) for tensor in inputs.values()]:
            obstacle = "it changes its input in place"
        if obstacle:
            self._check_alone(obstacle)
        elif self._first.made:
            self._keep_inputs(leaves, inputs)
            if self._may_stop_early:
                self._first.judge_by_the_last()
            self._first.finish(result)
        self._let_go(keep=obstacle is not None)
        return result

    def _pack_first(self, old: set[int], tensor: torch.Tensor) -> object:
        """Weights, buffers and inputs exist anyway, so they are saved as with no policy."""
        part = local(tensor)
        if not is_ordinary(part) or storage_id(part) in old or is_weight(tensor):
            self._first.note_kept(tensor)
            self._dropped.append(None)
            return self._outer.pack(tensor)
        dropped = _Dropped(self, self._first.note_made(tensor))
        self._dropped.append(weakref.ref(dropped))
        return dropped

    def _unpack_first(self, saved: object) -> torch.Tensor:
        return saved.get() if isinstance(saved, _Dropped) else self._outer.unpack(saved)

    def _obstacle_in(self, inputs: list[torch.Tensor]) -> str | None:
        if not all(is_ordinary(local(each)) and not each.is_inference() for each in inputs):
            return "an input is no ordinary tensor"
        inside = (each for each in self._snapshot.modules if each is not self._module)
        tables = [t for each in inside for t in torch_private.forward_hooks(each)]
        hooks = (
            hook
            for table in (*tables, *torch_private.GLOBAL_FORWARD_HOOKS)
            for hook in table.values()
        )
        # The hooks of known packages are written for PyTorch's checkpoints, which fire them twice.
        return None if all(map(is_known_code, hooks)) else "a forward hook would fire twice"

    def _check_alone(self, obstacle: str) -> None:
        """Ranks that repeat a collective would wait for ever for one that does not."""
        if self._snapshot.communicates and torch.distributed.is_initialized():
            raise Error(
                f"the policy cannot recompute {type(self._module).__name__}, in which the ranks "
                f"communicate, because {obstacle}. {_ADVICE}"
            )

    def _keep_inputs(self, leaves: list[Any], inputs: dict[int, torch.Tensor]) -> None:
        kept = {}
        for key, tensor in inputs.items():
            # Code may change an input afterwards, as in `x += mlp(x)`, unless autograd saved it.
            may_change = storage_id(local(tensor)) not in self._first.kept_storages
            copies = may_change and is_dense(tensor) and not tensor.storage_offset()
            stored = tensor.detach().clone() if copies else tensor
            kept[key] = _Input(self._outer.keep(stored), tensor.requires_grad)
        self._leaves = [kept.get(id(leaf), leaf) for leaf in leaves]

    def _let_go(self, *, keep: bool) -> None:
        self._first.made.clear()
        self.has_ended = True
        for reference in filter(None, self._dropped):
            dropped = reference()
            if dropped is None or dropped.tensor is None:
                continue
            if torch_private.version(dropped.tensor) != dropped.version:
                dropped.call = None  # so that backward raises, as it does with no policy
                continue
            if keep:
                dropped.kept, dropped.call = self._outer.keep(dropped.tensor), None
            dropped.tensor = None
        if keep:
            del self._snapshot

    # The second run

    def run_again(self) -> None:
        inputs = {id(leaf): leaf for leaf in self._leaves if isinstance(leaf, _Input)}
        tensors = {key: each.get() for key, each in inputs.items()}
        leaves = [tensors.get(id(leaf), leaf) for leaf in self._leaves]
        args, kwargs = torch_private.tree_unflatten(leaves, self._structure)
        second, result = _Run(), None
        hooks = self._hooks(functools.partial(self._pack_again, second), lambda each: each)
        complaint = (
            f"the policy recomputes {type(self._module).__name__}, whose second run differs from "
            "its first, so the gradients of this backward are not valid. It depends on something "
            f"that changed and that is not among its attributes or arguments. {_ADVICE}"
        )
        try:
            with self._snapshot.rewound():
                with self._as_in_first_run(), hooks, suppress(_Complete):
                    result = self._forward(*args, **kwargs)
                second.finish(result, like=self._first)
            made = list(second.made)
        except (Error, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise Error(complaint) from error
        finally:
            second.made.clear()  # the second run's graph holds on to its hooks
        if second.layouts != self._first.layouts:
            raise Error(complaint)
        second.fingerprint.check(self._first.fingerprint, complaint)
        self._refill(made)
        storages = {tensor.untyped_storage() for tensor in map(local, made)}
        paging.note_recomputed(sum(storage.nbytes() for storage in storages))

    def _refill(self, made: list[torch.Tensor]) -> None:
        is_last = torch_private.in_backward() and not torch_private.keeps_graph()
        for reference, tensor in zip(filter(None, self._dropped), made, strict=True):
            if (dropped := reference()) and dropped.call is self:
                dropped.tensor, dropped.version = tensor, torch_private.version(tensor)
                dropped.call = None if is_last else self
        if is_last:  # a branch that backward never reaches would keep these alive
            del self._snapshot, self._leaves

    def _pack_again(self, second: _Run, tensor: torch.Tensor) -> torch.Tensor:
        position = len(second.layouts)
        if position < len(self._dropped) and self._dropped[position] is None:
            second.note_kept(tensor)
        else:
            second.note_made(tensor)
        is_last = position + 1 >= len(self._dropped)
        if is_last and self._may_stop_early and not self._first.needs_result:
            raise _Complete
        return tensor.detach()

    @contextmanager
    def _as_in_first_run(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(torch.enable_grad())
            for device_type, (dtype, enabled) in self._autocasts.items():
                undo.enter_context(torch.autocast(device_type, dtype, enabled, cache_enabled=False))
            for table in torch_private.GLOBAL_FORWARD_HOOKS:
                if late := [key for key, hook in table.items() if not is_known_code(hook)]:
                    undo.callback(_set_hooks, table, dict(table))
                    _set_hooks(table, {key: table[key] for key in table if key not in late})
            yield


def _is_input(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)


def _autocasts(device_types: set[str]) -> dict[str, tuple[torch.dtype, bool]]:
    return {
        kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        for kind in filter(torch.amp.is_autocast_available, device_types)
    }


def _set_hooks(table: dict[int, Any], hooks: dict[int, Any]) -> None:
    table.clear()
    table.update(hooks)
