"""Megatron's and MindSpeed's arguments, in our terms."""

import os
import re
from collections.abc import Sequence
from typing import Any

from .._base.sizes import parse_size
from .._pager.policy import Policy
from . import command_line, pipeline
from .options import Options
from .pipeline import Pipeline
from .translation import Translation

_MOE_LEVELS = {"disable": None, "level0": 0, "level1": 1}
# A namespace holds them though nobody chose them, and they are the names of Megatron's own layer.
_DEFAULT_SWAP_MODULES = "input_norm,self_attention,post_attention_norm"
# What MindSpeed's parser makes of `--virtual-optimizer all`.
_PARSED_ALL = "65.0"


def translate(args: object, stage: int | None) -> Translation:
    options = Options(_given(args))
    layout = pipeline.read(options)
    if stage is None and layout.stages > 1:
        raise ValueError(
            f"--pipeline-model-parallel-size is {layout.stages}: say with stage= which stage "
            "this process runs"
        )
    policy = Policy(
        stage=0 if stage is None else stage,
        stages=layout.stages,
        chunks=layout.chunks,
        noop_layers=layout.noop_layers,
        **_activations(options, layout),
        **_optimizer(options, layout),
        **_moe(options),
    )
    return Translation(policy, list(options.unread))


def _given(args: object) -> dict[str, list[str]]:
    if isinstance(args, str):
        given = command_line.options_in(command_line.words_in(args))
        if args.strip() and not given:
            raise ValueError(
                f"{args[:60]!r} has no option such as --swap-attention. Pass the arguments, not "
                "the name of a script"
            )
        return given
    if isinstance(args, Sequence) and not isinstance(args, bytes):
        return command_line.options_in(str(word).strip() for word in args)
    if isinstance(args, os.PathLike) or not hasattr(args, "__dict__"):
        raise TypeError(f"args must be a list, text or a namespace, not {type(args).__name__}")
    return {
        f"--{name.replace('_', '-')}": _as_words(name, value)
        for name, value in vars(args).items()
        if _is_set(name, value)
    }


def _is_set(name: str, value: object) -> bool:
    if isinstance(value, str | list | tuple | set):
        return bool(value) and (name, value) != ("swap_modules", _DEFAULT_SWAP_MODULES)
    return value is not None and value is not False


def _as_words(name: str, value: object) -> list[str]:
    if value is True:
        return []
    words = list(map(str, value)) if isinstance(value, list | tuple | set) else [str(value)]
    return ["all" if (name, word) == ("virtual_optimizer", _PARSED_ALL) else word for word in words]


def _activations(options: Options, layout: Pipeline) -> dict[str, Any]:
    granularity = options.choice("--recompute-granularity", ("full", "selective"))
    of_experts = options.flag("--moe-layer-recompute")
    swapped: int | str = layout.stage_layers
    recomputed: int | str
    if options.flag("--recompute-activations") or of_experts or granularity == "selective":
        recomputed = layout.stage_layers if _selects_the_mlp(options, of_experts) else 0
    elif (method := options.choice("--recompute-method", ("block", "uniform"))) == "uniform":
        recomputed = layout.stage_layers
    elif (counted := _recomputed(options, layout)) is not None:
        recomputed = counted
        swapped = counted if method == "block" else swapped
    elif method or granularity:
        asking = "--recompute-method block" if method else "--recompute-granularity full"
        raise ValueError(f"{asking} needs --recompute-num-layers")
    else:
        recomputed = 0
    settings: dict[str, Any] = {"recompute_layers": recomputed}
    if options.flag("--swap-attention"):
        settings |= {"swap_layers": swapped, "swap_modules": options.items("--swap-modules")}
    return settings


def _selects_the_mlp(options: Options, of_experts: bool) -> bool:
    """The other parts that Megatron can select are inside its own layers, and so are left over."""
    name = "--recompute-modules"
    modules = options.items(name) or ["core_attn"]
    ours = {"moe"} if "--num-experts" in options.unread else {"mlp", "moe"}
    if others := [module for module in modules if module not in ours]:
        options.unread[f"{name} {' '.join(others)}"] = []
    return of_experts or not ours.isdisjoint(modules)


def _recomputed(options: Options, layout: Pipeline) -> int | None:
    layers = options.count("--recompute-num-layers", least=0)
    if layers is None:
        return None
    if not options.flag("--enable-recompute-layers-per-pp-rank"):
        layers *= layout.chunks  # the count is of each chunk's
    return layers if layout.stage_layers == "all" else min(layers, layout.stage_layers)


def _optimizer(options: Options, layout: Pipeline) -> dict[str, Any]:
    name = "--virtual-optimizer"
    if any(re.fullmatch(r"\d+,\d+", word) for word in options.unread.get(name, ())):
        raise ValueError(f"{name} is ambiguous: write 1.5 for a fraction, and 1 5 for two stages")
    items = options.items(name)
    if items is None:
        return {}
    if len(items) not in (1, layout.stages):
        raise ValueError(
            f"{name} has the values {items}: give one, or one for each of the {layout.stages} "
            "pipeline stage(s)"
        )
    sizes = tuple(_offloaded(name, item) for item in items)
    return {"optimizer_mode": "virtual", "optimizer_offload": sizes if sizes[1:] else sizes[0]}


def _offloaded(name: str, item: str) -> int | str:
    if item == "all":
        return item
    try:
        return parse_size(f"{float(item)} GiB", name=name, allow_zero=True)
    except ValueError:
        raise ValueError(f"{name} takes 'all' or a number of GiB; it is {item!r}") from None


def _moe(options: Options) -> dict[str, Any]:
    level = _MOE_LEVELS[options.choice("--moe-zero-memory", _MOE_LEVELS) or "disable"]
    layers = options.count("--moe-zero-memory-num-layers", least=0) if level == 1 else None
    return {"moe_memory_level": level, "moe_memory_layers": layers}
