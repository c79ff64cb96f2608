"""Placement by hand."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import nn

from .._base.compiled import is_compiled
from .._base.layers import Rule, Swap, find_layers, find_mlp, named_in
from .._base.sizes import check_count, parse_size

Size = int | float | str

#: EBB_PLANNED
PLANNED = 2**64 - 1

#: In the order of ebb_state_mode.
OPTIMIZER_MODES = ("planned", "virtual", "host")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Placement by hand, for `Session.attach`. Whatever is left as None is planned.

    Layer j of model chunk c has the priority q = j * chunks + c; with one chunk that is its index.

    Args:
        swap_layers: Offload the activations of the layers with q below this, or of "all", even
            where memory is ample, and keep those of the others.
        swap_modules: Offload only inside the submodules with these names.
        recompute_layers: Recompute in backward the MLP of the layers with q below this. With
            "auto", the plan reruns as many whole layers as pay.
        recompute_modules: Recompute the submodules with these names, instead of the MLP.
        prefetch_layers: Start fetching activations this many layers ahead of backward.
        noop_layers: Global indices of placeholder layers, which only use up a priority.
        smallest_tensor: Activations below this size stay in memory.
        optimizer_offload: How much optimizer state leaves memory: "all", a size, or one size for
            each pipeline stage. The rest stays.
        optimizer_mode: On a GPU, where the state lives and who updates it: "planned", "virtual"
            or "host". It changes nothing for a model on the CPU.
        moe_memory_level: The memory level, 0 or 1, of each `moe.MoELayer`. None keeps its own.
        moe_memory_layers: Only layers with q below this get level 1, and the others 0. 0 is all.
        stage: This process's pipeline stage.
        stages: The number of pipeline stages.
        chunks: The number of model chunks, of equal length, that this stage's layers form.
    """

    swap_layers: int | Literal["all"] | None = None
    swap_modules: Sequence[str] | None = None
    recompute_layers: int | Literal["all", "auto"] = 0
    recompute_modules: Sequence[str] | None = None
    prefetch_layers: int | None = None
    noop_layers: Sequence[int] = ()
    smallest_tensor: Size = 0
    optimizer_offload: Size | Sequence[Size] | None = None
    optimizer_mode: Literal["planned", "virtual", "host"] = "planned"
    moe_memory_level: int | None = None
    moe_memory_layers: int | None = None
    stage: int = 0
    stages: int = 1
    chunks: int = 1

    def __post_init__(self) -> None:
        for name, words in (("swap_layers", ("all",)), ("recompute_layers", ("all", "auto"))):
            if getattr(self, name) not in (None, *words):
                check_count(name, getattr(self, name))
        for name in ("swap_modules", "recompute_modules"):
            names = getattr(self, name)
            if names is not None:
                object.__setattr__(self, name, _as_names(name, names))
        object.__setattr__(self, "noop_layers", tuple(self.noop_layers))
        for index in self.noop_layers:
            check_count("each of noop_layers", index)
        for name in ("prefetch_layers", "moe_memory_layers"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_count("stages", self.stages, least=1)
        check_count("chunks", self.chunks, least=1)
        check_count("stage", self.stage)
        if self.stage >= self.stages:
            raise ValueError(f"stage must be below stages={self.stages}; it is {self.stage}")
        if self.optimizer_mode not in OPTIMIZER_MODES:
            raise ValueError(
                f"optimizer_mode must be one of {OPTIMIZER_MODES}; it is {self.optimizer_mode!r}"
            )
        if self.moe_memory_level not in (None, 0, 1):
            raise ValueError(f"moe_memory_level must be 0 or 1; it is {self.moe_memory_level!r}")
        if self.moe_memory_layers and self.moe_memory_level == 0:
            raise ValueError("moe_memory_layers counts the layers at level 1, but the level is 0")
        _smallest_bytes(self)
        optimizer_offload_bytes(self)


def _as_names(option: str, value: Any) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else tuple(value)
    if not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"{option} must be names of submodules; it is {value!r}")
    return names


def _smallest_bytes(policy: Policy) -> int:
    return parse_size(policy.smallest_tensor, name="smallest_tensor", allow_zero=True)


def placement_by_hand(policy: Policy) -> tuple[int, int]:
    """Those two members of ebb_policy."""
    distance = PLANNED if policy.prefetch_layers is None else policy.prefetch_layers
    return optimizer_offload_bytes(policy), distance


def optimizer_offload_bytes(policy: Policy) -> int:
    setting = policy.optimizer_offload
    if setting is None:
        return PLANNED
    sizes = [setting] if isinstance(setting, Size) else list(setting)
    if len(sizes) not in (1, policy.stages):
        raise ValueError(
            f"optimizer_offload has {len(sizes)} sizes: give one, or one for each of the "
            f"{policy.stages} stages"
        )
    parsed = [
        PLANNED - 1
        if isinstance(size, str) and size.strip().lower() == "all"
        else parse_size(size, name="optimizer_offload", allow_zero=True)
        for size in sizes
    ]
    return parsed[policy.stage % len(parsed)]


def priorities(policy: Policy, layer_count: int) -> list[int]:
    """The priority of each real layer of this stage, chunk after chunk."""
    noops = set(policy.noop_layers)
    for length in range(1, layer_count + len(noops) + 1):
        real = [
            index * policy.chunks + chunk
            for chunk in range(policy.chunks)
            for index in range(length)
            if (chunk * policy.stages + policy.stage) * length + index not in noops
        ]
        total = length * policy.chunks * policy.stages
        if len(real) == layer_count and all(noop < total for noop in noops):
            return real
    if layer_count == 0 and not noops:
        return []
    raise ValueError(
        f"{layer_count} layers and noop_layers={sorted(noops)} do not make {policy.chunks} equal "
        f"chunk(s) on each of {policy.stages} stage(s)"
    )


@dataclass
class Placement:
    """A policy, worked out for one model."""

    rules: dict[nn.Module, Rule]
    recomputed: list[nn.Module]
    moe_levels: dict[Any, int]
    #: The plan chooses among the recomputed modules.
    is_planned: bool = False


def place(policy: Policy, chunks: Sequence[nn.Module]) -> Placement:
    """Raises ValueError for a policy that does not fit the model, and changes nothing."""
    layers = [layer for chunk in chunks for layer in find_layers(chunk)]
    by_hand = policy.swap_layers is not None or policy.swap_modules is not None
    if not layers and (by_hand or policy.recompute_layers or policy.prefetch_layers is not None):
        raise ValueError("this policy needs layers: a ModuleList or Sequential of like modules")
    for option in ("swap_modules", "recompute_modules"):
        for name in getattr(policy, option) or ():
            if not any(named_in(layer, [name]) for layer in layers):
                known = ", ".join(name for name, _ in layers[0].named_children()) if layers else ""
                raise ValueError(f"{option}: no layer has a submodule {name!r}; there are: {known}")

    planned = Rule(smallest_bytes=_smallest_bytes(policy))
    placement = Placement(dict.fromkeys(chunks, planned), [], _moe_levels(policy, chunks, layers))
    # Chunks need to be equal only where priorities matter.
    placement.is_planned = policy.recompute_layers == "auto"
    ranked = by_hand or policy.noop_layers or policy.recompute_layers not in (None, 0, "auto")
    order = priorities(policy, len(layers)) if ranked else range(len(layers))
    for layer, priority in zip(layers, order, strict=True):
        swap = Swap.NEVER if by_hand else Swap.PLANNED
        if by_hand and _includes(policy.swap_layers, priority):
            swap = Swap.ALWAYS if policy.swap_modules is None else swap
            for module in named_in(layer, policy.swap_modules or ()):
                placement.rules[module] = replace(planned, swap=Swap.ALWAYS)
        placement.rules[layer] = replace(planned, swap=swap, is_layer=True)
        if _includes(policy.recompute_layers or 0, priority):
            placement.recomputed += _to_recompute(policy, layer)
    if not placement.is_planned:
        _check_recomputable(placement.recomputed, chunks)
    return placement


def _check_recomputable(recomputed: list[nn.Module], chunks: Sequence[nn.Module]) -> None:
    modules = (module for chunk in chunks for module in chunk.modules()) if recomputed else ()
    for compiled in filter(is_compiled, modules):
        if not set(recomputed).isdisjoint(compiled.modules()):
            raise ValueError(
                "a policy cannot recompute inside a compiled module, since that would change its "
                "graph and so its results. Use torch.utils.checkpoint there"
            )


def _moe_levels(
    policy: Policy, chunks: Sequence[nn.Module], layers: list[nn.Module]
) -> dict[Any, int]:
    if policy.moe_memory_level is None and policy.moe_memory_layers is None:
        return {}
    if policy.moe_memory_layers:
        ranked = zip(layers, priorities(policy, len(layers)), strict=True)
        levels = {layer: int(priority < policy.moe_memory_layers) for layer, priority in ranked}
    else:
        levels = dict.fromkeys(chunks, int(policy.moe_memory_level != 0))
    found = {
        module: level
        for part, level in levels.items()
        for module in part.modules()
        if hasattr(type(module), "memory_level")
    }
    if not found:
        raise ValueError("this policy needs an ebbtide.moe.MoELayer in the model's layers")
    return found


def _includes(limit: int | str | None, priority: int) -> bool:
    return not isinstance(limit, int) or priority < limit


def _to_recompute(policy: Policy, layer: nn.Module) -> list[nn.Module]:
    if policy.recompute_modules is not None:
        return named_in(layer, policy.recompute_modules)
    if policy.recompute_layers == "auto":
        return [layer]
    mlp = find_mlp(layer)
    if mlp is None:
        raise ValueError(
            f"recompute_layers: no one submodule of {type(layer).__name__} is its MLP; name what "
            "to recompute with recompute_modules"
        )
    return [mlp]
