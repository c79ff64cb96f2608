"""How Megatron's arguments lay the layers out over pipeline stages and their chunks."""

import re
from dataclasses import dataclass
from typing import Literal

from .options import Options, whole_number

_LAYOUT = "--pipeline-model-parallel-layout"
_CHUNK_LAYERS = "--num-layers-per-virtual-pipeline-stage"
# With these the stages differ in length, so --num-layers does not give this one's.
_UNEVEN_STAGES = re.compile(
    r"num-layer-list|-pipeline-num-layers|num-layers-in-\w+-pipeline|standalone-embedding"
)


@dataclass(frozen=True)
class Pipeline:
    stages: int
    chunks: int
    stage_layers: int | Literal["all"]  #: with the placeholders; "all" where it is not known
    noop_layers: list[int]


def read(options: Options) -> Pipeline:
    stages = options.count("--pipeline-model-parallel-size", least=1) or 1
    layers = options.count("--num-layers", least=1)
    noops = _noop_layers(options, layers)
    embedding = options.flag("--account-for-embedding-in-pipeline-split")
    loss = options.flag("--account-for-loss-in-pipeline-split")
    places = layers and layers + embedding + loss
    is_even = not any(name == _LAYOUT or _UNEVEN_STAGES.search(name) for name in options.unread)
    if noops and not is_even:
        raise ValueError("--noop-layers needs pipeline stages of equal length")
    stage_layers = places // stages if places and is_even and not places % stages else None
    chunks = _chunks(options, stages, stage_layers)
    if (embedding or loss) and (noops or chunks > 1):
        # A policy's chunks are of equal length, so these two stand in them as placeholders.
        if not places:
            raise ValueError("--account-for-...-in-pipeline-split needs --num-layers")
        noops = [0] * embedding + [index + embedding for index in noops] + [places - 1] * loss
    return Pipeline(stages, chunks, stage_layers or "all", noops)


def _noop_layers(options: Options, layers: int | None) -> list[int]:
    items = options.items("--noop-layers") or ()
    indices = sorted({whole_number("each of --noop-layers", item, least=0) for item in items})
    if indices and layers and indices[-1] >= layers:
        raise ValueError(f"--noop-layers has {indices[-1]}, but --num-layers is {layers}")
    return indices


def _chunks(options: Options, stages: int, stage_layers: int | None) -> int:
    # Megatron works the second one out, so only a namespace has it.
    names = "--num-virtual-stages-per-pipeline-rank", "--virtual-pipeline-model-parallel-size"
    counts = {name: options.count(name, least=1) for name in names}
    if layout := options.items(_LAYOUT):
        counts[_LAYOUT] = _chunks_of_layout("".join(layout), stages)
    if chunk_layers := options.count(_CHUNK_LAYERS, least=1):
        if stage_layers and not stage_layers % chunk_layers:
            counts[_CHUNK_LAYERS] = stage_layers // chunk_layers
        elif not any(counts.values()):
            raise ValueError(
                f"{_CHUNK_LAYERS} {chunk_layers} needs {stages} equal stage(s), and a "
                f"--num-layers that makes a multiple of {stages * chunk_layers}"
            )
    given = {name: count for name, count in counts.items() if count}
    if len(set(given.values())) > 1:
        raise ValueError(f"these give different numbers of chunks for a stage: {given}")
    return max(given.values(), default=1)


def _chunks_of_layout(layout: str, stages: int) -> int:
    """In a layout such as Et|(tt|)*6L, bars part the chunks, and a star repeats."""
    parts = re.findall(r"(\([^()]*\)|.)(?:\*(\d{1,9}))?", layout)
    total = 1 + sum(part.count("|") * int(times or 1) for part, times in parts)
    if total % stages:
        raise ValueError(f"{_LAYOUT} has {total} parts, which {stages} stages cannot share equally")
    return total // stages
