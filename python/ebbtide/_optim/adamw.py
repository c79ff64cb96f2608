"""AdamW, with its state paged under a session."""

import math
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, overload

import torch
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from .._base import torch_private
from .._base.compiled import is_inside_compiled_code
from .._base.errors import StorageError
from .._base.patches import wrapped
from .._base.ranks import local
from .._base.tensors import Activity, Role
from .._pager import paging, recovery
from .._pager.update import UpdateOptions, state_arrays
from . import dcp
from . import in_backward as early
from .checks import Checks
from .clipping import gradient_norm, scale
from .sharding import Shards
from .state import OWN_NAMES, converted, unpacked
from .updates import Updates, Work

# As PyTorch's AdamW loads a group: what a missing key means, and what it overrides. Whether a state
# was once capturable changes nothing in it.
_OLD_GROUP = {"amsgrad": False, "maximize": False}
_FIXED_KEYS = {"decoupled_weight_decay": True, "capturable": False}

_Hyperparameters = tuple[float, float, float, float, float]
_Work = tuple[dict[str, Any], torch.Tensor, torch.Tensor]  # a group, a parameter, its gradient
_Versions = list[tuple[weakref.ref[torch.Tensor], int]]


class _Done(NamedTuple):
    """What a call that raises has done already, so that repeating it does that no second time."""

    #: The gradients of a call that has had its effect, and has not yet returned.
    clipped: _Versions | None = None
    stepped: _Versions | None = None
    norm: float | None = None
    has_exchanged: bool = False


def _versions(gradients: list[torch.Tensor]) -> _Versions:
    with torch_private.no_subclass_function():
        return [
            (weakref.ref(g), 0 if g.is_inference() else torch_private.version(g)) for g in gradients
        ]


def _are_same(earlier: _Versions | None, gradients: list[torch.Tensor]) -> bool:
    if earlier is None:
        return False
    then, now = ([(id(ref()), n) for ref, n in side] for side in (earlier, _versions(gradients)))
    return then == now


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` in one fused pass, with the same bits under every budget.

    It takes PyTorch's arguments and exchanges its `state_dict` with PyTorch's optimizer. bf16 and
    fp16 parameters get fp32 state and fp32 master weights. `foreach` and `fused` change nothing.

    Args:
        overlap: Under a session, `step()` returns at once, and each parameter is updated just
            before it is next used, so that the disk works while the next forward computes.
        in_backward: Each parameter is updated as soon as backward has completed its gradient, and
            the gradient is dropped. That rules out clipping, a GradScaler and accumulation.
        state_bits: With 8, both moments are kept in 8 bits, with a scale for every 32 elements.
            That rounds them. A `state_dict` has fp32 either way.
        shard_state: True, or a process group: each of these ranks, which must hold the same
            parameters and gradients, keeps the state of only its share of them.
    """

    _ebbtide_pages_itself = True
    _overlap = False
    _in_backward = False
    _state_bits = 32
    _shards: Shards | None = None
    _done = _Done()

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        overlap: bool = False,
        in_backward: bool = False,
        state_bits: int = 32,
        shard_state: bool | ProcessGroup = False,
    ) -> None:
        if state_bits not in (8, 32):
            raise ValueError(f"state_bits must be 8 or 32; it is {state_bits!r}")
        if shard_state is not False:
            if overlap:
                raise ValueError(
                    "shard_state cannot be combined with overlap: the ranks must exchange "
                    "parameters in one order, and an overlapped update is made at its first use"
                )
            self._shards = Shards(shard_state)
        for name, value in (("lr", lr), ("weight_decay", weight_decay)):
            if not value >= 0:
                raise ValueError(f"{name} must be at least 0; it is {value}")
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": True,
        }
        super().__init__(params, defaults)
        self._checks = Checks()
        self._overlap, self._in_backward, self._state_bits = overlap, in_backward, state_bits
        if in_backward:
            early.enroll(self)
        _note_returns(type(self))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            _hyperparameters(self.defaults | param_group)
        super().add_param_group(param_group)
        if self._shards:
            self._shards.add(self.param_groups[-1]["params"])

    def __getstate__(self) -> dict[str, Any]:
        self.wait()
        options = {"_overlap": self._overlap, "_in_backward": self._in_backward}
        return (
            super().__getstate__()
            | options
            | {"_state_bits": self._state_bits, "_shards": self._shards}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._checks = Checks()
        if self._in_backward:
            early.enroll(self)
        _note_returns(type(self))

    def wait(self) -> None:
        """Finish a pending update now, as before reading a clock. No result depends on it."""
        recovery.finish_updates()

    def _wait_for_own(self) -> None:
        """Another optimizer's update may go on waiting."""
        recovery.finish_updates(if_any_of=(p for g in self.param_groups for p in g["params"]))

    @torch_private.disable_dynamo
    @torch.no_grad()
    def clip_grad_norm_(
        self, max_norm: float, *, process_group: ProcessGroup | None = None
    ) -> torch.Tensor:
        """Scale the gradients so that their 2-norm is at most `max_norm`, and return what it was.

        The norm covers all shards of sharded parameters and of experts. With `process_group` it
        also covers the other ranks of that group, which hold other parts of the model: pipeline
        stages.
        """
        if not float(max_norm) >= 0:
            raise ValueError(f"max_norm must be at least 0; it is {max_norm}")
        early.refuse_clipping(p for group in self.param_groups for p in group["params"])
        self._wait_for_own()
        gradients = self._gradients()
        done = self._done
        if done.norm is not None and _are_same(done.clipped or done.stepped, gradients):
            recovery.change_tensors(lambda: None)
        else:
            self._clip(gradients, float(max_norm), process_group)
        norm = torch.tensor(self._done.norm, dtype=torch.float32, device="cpu")
        self._done = self._done._replace(clipped=None)
        return norm

    def _clip(
        self, gradients: list[torch.Tensor], max_norm: float, group: ProcessGroup | None
    ) -> None:
        if paging.pager:
            paging.pager.pending.finish_for(gradients)
        parameters = [p for members in self.param_groups for p in members["params"]]
        norm = gradient_norm(parameters, group)

        def when_begun() -> None:
            self._done = self._done._replace(norm=norm, clipped=_versions(gradients))

        # With NaN first, min() keeps it, and the gradients become NaN as in PyTorch.
        scale(gradients, min(max_norm / (norm + 1e-6), 1.0), when_begun)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    @torch_private.disable_dynamo
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient. If it raises, it can be called again: with
        the same gradients it then finishes that step, and takes no second one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._wait_for_own()
        early.before_step(self)
        work = self._with_gradients()
        gradients = [gradient for _, _, gradient in work]
        if self._shards:
            work = [item for item in work if self._owns(item[1])]
        pager = paging.pager
        try:
            if not _are_same(self._done.stepped, gradients):
                self._done = self._done._replace(stepped=None)
                with pager.pending.lock if pager else nullcontext():
                    self._update(work, self.param_groups, _versions(gradients))
        except StorageError as error:
            if not (closure and pager and self._done.stepped is not None):
                raise
            pager.raise_later(error)  # the closure would make new gradients
        if self._shards and not self._done.has_exchanged:
            with pager.apart(Activity.UPDATING) if pager else nullcontext():
                self._shards.exchange([parameter for _, parameter, _ in work])
            self._done = self._done._replace(has_exchanged=True)
        early.after_step(self)
        return loss

    def _settings(self) -> list[object]:
        return [(_hyperparameters(g), g["amsgrad"], g["maximize"]) for g in self.param_groups]

    def _saving_of_8_bits(self) -> float:
        """As a share of the state, for the report's advice."""
        with torch_private.no_torch_function():
            now, packed = (
                sum(
                    array.length(p.numel()) * array.dtype.itemsize
                    for group in self.param_groups
                    for p in group["params"]
                    for array in state_arrays(p.dtype, p.is_cpu, group["amsgrad"], bits)
                    if array and self.state.get(p)
                )
                for bits in (self._state_bits, 8)
            )
        return 1 - packed / now if now else 0

    def _update_now(self, members: list[early.Member]) -> None:
        work = self._with_gradients(members)
        with paging.pager.pending.lock if paging.pager else nullcontext():
            self._update(work, [group for group, _ in members], None)

    @torch.no_grad()
    def _update(
        self, work: list[_Work], groups: list[dict[str, Any]], stepped: _Versions | None
    ) -> None:
        """All that can fail comes first, and changes nothing. The rest is made whole. `stepped`
        is None unless this is `step()`."""
        pager, is_step = paging.pager, stepped is not None
        snapshots = {id(group): _hyperparameters(group) for group in groups}
        counts: dict[int, tuple[torch.Tensor, int]] = {}  # a parameter may be listed twice
        options: dict[tuple[int, int], UpdateOptions] = {}
        items = []
        for group, parameter, gradient in work:
            state = self.state[parameter]
            arrays = self._checks.state_arrays(state, parameter, group["amsgrad"], self._state_bits)
            step = state["step"]
            _, count = counts.get(id(parameter)) or (step, int(step.item()))
            counts[id(parameter)] = step, count + 1
            if (key := (id(group), count + 1)) not in options:
                maximize = bool(group["maximize"])
                options[key] = UpdateOptions(*snapshots[id(group)], 1.0, count + 1, maximize)
            items.append(Work(parameter, gradient, arrays, options[key]))
        hides_transfers = self._overlap and is_step and pager is not None and not pager.is_resting
        updates = Updates(items, overlaps=hides_transfers and not is_inside_compiled_code())
        done = _Done(stepped=stepped, norm=self._done.norm)

        def commit() -> None:
            self._done = done
            for step, count in counts.values():
                step.fill_(count)
            updates.commit()

        recovery.change_tensors(commit, Activity.UPDATING if is_step else None)

    @property
    def _ebbtide_overlaps(self) -> bool:
        return self._overlap

    def _gradients(self) -> list[torch.Tensor]:
        return [gradient for _, _, gradient in self._with_gradients()]

    def _owns(self, parameter: torch.Tensor) -> bool:
        return self._shards is None or self._shards.owns(parameter)

    def _with_gradients(self, members: list[early.Member] | None = None) -> list[_Work]:
        members = members or [(g, p) for g in self.param_groups for p in g["params"]]
        with torch_private.no_subclass_function():  # gates and guards have no say in any of this
            work = [(group, p, grad) for group, p in members if (grad := p.grad) is not None]
            for _, parameter, gradient in work:
                self._checks.check_gradient(parameter, gradient)
        return work

    @torch_private.disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As PyTorch's, but within the budget."""
        early.before_zeroing(self, set_to_none)
        pager = paging.pager
        if set_to_none:
            with torch_private.no_subclass_function():
                super().zero_grad(set_to_none)
            return
        if pager is None:
            super().zero_grad(set_to_none)
            return
        for gradient in self._gradients():
            if gradient.grad_fn is not None:
                gradient.detach_()
            elif gradient.requires_grad:
                gradient.requires_grad_(False)
            if not pager.pending.zero(gradient):
                paging.zero(local(gradient))

    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's layout. What this optimizer keeps packed comes as a copy in fp32."""
        self.wait()
        dcp.prepare()
        owners = {id(state): p for p, state in self.state.items() if isinstance(p, torch.Tensor)}

        def unpack(_: object, packed: dict[str, Any]) -> None:
            for key, state in packed["state"].items():
                if id(state) in owners and isinstance(state, dict):
                    packed["state"][key] = unpacked(state, owners[id(state)])

        with self.register_state_dict_post_hook(unpack, True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the state of this optimizer or of `torch.optim.AdamW`. As in PyTorch, tensors that
        are kept as they come are shared, not copied."""
        self.wait()
        loaded: dict[torch.Tensor, dict[str, Any]] = {}

        # PyTorch would round these entries to each parameter's type, so they go around it.
        def take_state(_: object, given: dict[str, Any]) -> dict[str, Any]:
            matched = self._matched_state(given)
            owned = {index: p for index, p in matched.items() if self._owns(p)}
            for index, parameter in owned.items():
                loaded[parameter] = converted(given["state"][index], parameter, self._state_bits)
            rest = {key: value for key, value in given["state"].items() if key not in matched}
            for index in owned:
                entries = given["state"][index].items()
                rest[index] = {name: v for name, v in entries if name not in OWN_NAMES}
            groups = [self.defaults | _OLD_GROUP | g | _FIXED_KEYS for g in given["param_groups"]]
            return given | {"state": rest, "param_groups": groups}

        def put_state(_: object) -> None:
            for parameter, state in loaded.items():
                self.state[parameter] = state | self.state[parameter]

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, True),
        ):
            super().load_state_dict(state_dict)
        arrays = [local(value) for state in loaded.values() for value in state.values()]
        paging.adopt(arrays, Role.OPTIMIZER)

    def _matched_state(self, given: dict[str, Any]) -> dict[Any, torch.Tensor]:
        """The parameters that have state there, by their keys."""
        ours = [group["params"] for group in self.param_groups]
        theirs = [group["params"] for group in given["param_groups"]]
        if list(map(len, ours)) != list(map(len, theirs)):
            raise ValueError(
                f"the loaded state has groups of {list(map(len, theirs))} parameters, and this "
                f"optimizer of {list(map(len, ours))}"
            )
        matched = {
            index: parameter
            for parameters, indices in zip(ours, theirs, strict=True)
            for parameter, index in zip(parameters, indices, strict=True)
            if given["state"].get(index)
        }
        if self._shards:
            self._shards.check_loaded(list(matched.values()))
        return matched


def _note_returns(kind: type[AdamW]) -> None:
    """PyTorch has just wrapped `step` in its hooks, which may raise too. This goes around those."""
    if not hasattr(kind.step, "_ebbtide_notes_return"):
        step = kind.step = wrapped(kind.step, _step_and_note)  # type: ignore[method-assign]
        step._ebbtide_notes_return = True


def _step_and_note(hooked: Any, optimizer: AdamW, *args: Any, **kwargs: Any) -> Any:
    loss = hooked(optimizer, *args, **kwargs)
    optimizer._done = _Done()
    return loss


def _hyperparameters(group: dict[str, Any]) -> _Hyperparameters:
    """A checked snapshot, in the order of UpdateOptions."""
    for name in ("capturable", "differentiable"):
        if group.get(name):
            raise ValueError(f"ebbtide.AdamW cannot be {name}")
    if group["weight_decay"] != 0 and not group.get("decoupled_weight_decay", True):
        raise ValueError("ebbtide.AdamW needs decoupled_weight_decay: use torch.optim.Adam")
    beta1, beta2 = group["betas"]
    values = {"lr": group["lr"], "betas[0]": beta1, "betas[1]": beta2}
    values |= {"eps": group["eps"], "weight_decay": group["weight_decay"]}
    for name, value in values.items():
        limit = 1 if name.startswith("betas") else math.inf
        if name in ("lr", "weight_decay"):  # a schedule may take these below zero
            if not math.isfinite(value):
                raise ValueError(f"{name} must be finite; it is {value}")
        elif not 0 <= value < limit:
            raise ValueError(f"{name} must be at least 0 and below {limit}; it is {value}")
    lr, beta1, beta2, eps, weight_decay = map(float, values.values())
    return lr, beta1, beta2, eps, weight_decay
