"""A picture of one step, as SVG: memory by role against the budget, transfers, and the stalls."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from .._base.sizes import format_size
from . import svg
from .trace import MEMORY_KINDS, Trace

_WIDTH, _HEIGHT = 900, 520
_LEFT, _RIGHT = 76, 756
_MEMORY_COLUMNS = (_RIGHT - _LEFT) // 2
_RATE_COLUMNS = (_RIGHT - _LEFT) // 5
_PHASE_TOP = 62
_LETTER_WIDTH = 7

# From the bottom of the stack up, with colours that differ to colour-blind eyes too.
_STACK = {
    "unmovable": "#9aa1ab",
    "parameters": "#2f7fc1",
    "optimizer state": "#c77cb0",
    "gradients": "#1fa383",
    "activations": "#eda52b",
}
_READ_COLOUR, _WRITE_COLOUR, _STALL_COLOUR = "#56b4e9", "#8672d6", "#e0532f"
_RECOMPUTED_COLOUR = "#a8670a"


class _Panel(NamedTuple):
    top: int
    bottom: int
    full_scale: float

    def y(self, value: float) -> float:
        return self.bottom - (self.bottom - self.top) * value / self.full_scale


def write_picture(trace: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    Path(path).write_text("\n".join(_picture(Trace.from_data(trace))) + "\n", encoding="utf-8")


def _picture(step: Trace) -> Iterator[str]:
    title = f"One training step in {format_size(step.budget_bytes)}"
    yield from svg.opening(_WIDTH, _HEIGHT, title)
    yield svg.text(_LEFT, 24, title, style="title")
    yield svg.text(_LEFT, 44, _summary(step), style="quiet")
    yield from _phases(step)
    yield from _recomputed(step, top=_PHASE_TOP + 24)
    yield from _memory(step, top=96, bottom=326)
    yield from _traffic(step, top=348, bottom=428)
    yield from _stalls(step, top=448, bottom=484)
    yield from _time_axis(step, top=484)
    yield "</svg>"


def _summary(step: Trace) -> str:
    end = step.samples[-1]
    recomputed_bytes = sum(made.size_bytes for made in step.recomputed)
    return (
        f"{step.step_ns / 1e9:.3g} s, of which {sum(step.stall_ns_by_phase()) / 1e9:.2f} s stalled."
        f" Read {format_size(end.read_bytes)}, wrote {format_size(end.written_bytes)}."
        + (f" Recomputed {format_size(recomputed_bytes)}." if recomputed_bytes else "")
    )


def _recomputed(step: Trace, *, top: int) -> Iterator[str]:
    """A mark for each column in which something was made again."""
    for x in sorted(
        {round(_x(step, step.samples[made.point].start_ns)) for made in step.recomputed}
    ):
        yield svg.rect(x, top, 1.5, 6, f'fill="{_RECOMPUTED_COLOUR}"')
    if step.recomputed:
        yield from _key(top - 8, "recomputed", _RECOMPUTED_COLOUR)


def _phases(step: Trace) -> Iterator[str]:
    for span in step.phase_spans():
        left, right = _x(step, span.start_ns), _x(step, span.end_ns)
        if right - left >= 3:
            yield svg.rect(left + 1, _PHASE_TOP, right - left - 2, 22, 'class="panel" rx="3"')
        if right - left >= _LETTER_WIDTH * len(span.name):
            yield svg.text((left + right) / 2, _PHASE_TOP + 11, span.name, anchor="middle")


def _memory(step: Trace, *, top: int, bottom: int) -> Iterator[str]:
    panel = _Panel(top, bottom, 1.04 * max(step.budget_bytes, step.peak_bytes, 1))
    unit, unit_bytes = ("GiB", 2**30) if panel.full_scale > 3 * 2**30 else ("MiB", 2**20)
    for tick in svg.ticks(panel.full_scale / unit_bytes, 5):
        yield from _level(panel.y(tick * unit_bytes), f"{tick:g} {unit}")

    order = [MEMORY_KINDS.index(kind) for kind in _STACK]
    stacks = [list(accumulate(sizes[i] for i in order)) for sizes in _fullest_per_column(step)]
    # Each band is drawn from the floor, over the taller ones, so no seam shows between them.
    for layer, (kind, colour) in reversed(list(enumerate(_STACK.items()))):
        yield _area(panel, [stack[layer] for stack in stacks], colour)
        yield from _key(bottom - 8 - 22 * layer, kind, colour)

    budget_y = panel.y(step.budget_bytes)
    yield svg.line(_LEFT, budget_y, _RIGHT + 8, budget_y, "budget")
    yield svg.text(_RIGHT + 14, min(budget_y, bottom - 8 - 22 * len(_STACK)), "budget")


def _traffic(step: Trace, *, top: int, bottom: int) -> Iterator[str]:
    times_ns = [sample.start_ns for sample in step.samples]
    reads = _rates(times_ns, [sample.read_bytes for sample in step.samples])
    writes = _rates(times_ns, [sample.written_bytes for sample in step.samples])
    totals = [read + write for read, write in zip(reads, writes, strict=True)]
    panel = _Panel(top, bottom, max(totals) or 1)
    for tick in svg.ticks(panel.full_scale, 3):
        yield from _level(panel.y(tick), f"{tick:g} GB/s")
    yield _area(panel, totals, _WRITE_COLOUR)
    yield _area(panel, reads, _READ_COLOUR)
    yield from _key(bottom - 30, f"{step.channel} writes", _WRITE_COLOUR)
    yield from _key(bottom - 8, f"{step.channel} reads", _READ_COLOUR)


def _stalls(step: Trace, *, top: int, bottom: int) -> Iterator[str]:
    times_ns, stalled_ns = [], [0]
    for sample, later in pairwise(step.samples):
        stall_ns = min(sample.stall_ns, later.start_ns - sample.start_ns)
        times_ns += [sample.start_ns, sample.start_ns + stall_ns]
        stalled_ns += [stalled_ns[-1] + stall_ns] * 2
    panel = _Panel(top, bottom, 1)
    yield from _level(top, "100%")
    yield from _level(bottom, "0%")
    yield _area(panel, _rates([*times_ns, step.step_ns], stalled_ns), _STALL_COLOUR)
    yield from _key(bottom - 8, "time stalled", _STALL_COLOUR)


def _time_axis(step: Trace, *, top: int) -> Iterator[str]:
    for tick in svg.ticks(max(step.step_ns, 1) / 1e9, 10):
        x = _x(step, tick * 1e9)
        yield svg.line(x, top, x, top + 5, "grid")
        yield svg.text(x, top + 16, f"{tick:g} s", anchor="middle", style="quiet")


def _fullest_per_column(step: Trace) -> Iterator[tuple[int, ...]]:
    """No peak is averaged away, however brief."""
    samples = step.samples[:-1]
    times_ns = [sample.start_ns for sample in samples]
    for start_ns, end_ns in pairwise(_edges_ns(step.step_ns, _MEMORY_COLUMNS)):
        first = max(bisect_right(times_ns, start_ns) - 1, 0)
        within = samples[first : max(bisect_left(times_ns, end_ns), first + 1)]
        yield max((sample.memory_bytes for sample in within), key=sum)


def _rates(times_ns: Sequence[int], totals: Sequence[int]) -> list[float]:
    """How much a running total grows per nanosecond, in each column."""

    def total_at(time_ns: float) -> float:
        after = min(max(bisect_right(times_ns, time_ns), 1), len(times_ns) - 1)
        duration_ns = times_ns[after] - times_ns[after - 1]
        share = min((time_ns - times_ns[after - 1]) / duration_ns, 1) if duration_ns else 1
        return totals[after - 1] + share * (totals[after] - totals[after - 1])

    edges_ns = _edges_ns(times_ns[-1], _RATE_COLUMNS)
    return [(total_at(end) - total_at(start)) / (end - start) for start, end in pairwise(edges_ns)]


def _edges_ns(step_ns: int, column_count: int) -> list[float]:
    return [max(step_ns, 1) * edge / column_count for edge in range(column_count + 1)]


def _x(step: Trace, time_ns: float) -> float:
    return _LEFT + (_RIGHT - _LEFT) * time_ns / max(step.step_ns, 1)


def _area(panel: _Panel, values: Sequence[float], colour: str) -> str:
    column_width = (_RIGHT - _LEFT) / len(values)
    outline = "".join(f"V{panel.y(value):.1f}h{column_width:g}" for value in values)
    return f'<path fill="{colour}" d="M{_LEFT} {panel.bottom}{outline}V{panel.bottom}z"/>'


def _level(y: float, label: str) -> Iterator[str]:
    yield svg.line(_LEFT - 4, y, _RIGHT, y, "grid")
    yield svg.text(_LEFT - 8, y, label, anchor="end", style="quiet")


def _key(y: float, label: str, colour: str) -> Iterator[str]:
    yield svg.rect(_RIGHT + 14, y - 6, 12, 12, f'fill="{colour}" rx="2"')
    yield svg.text(_RIGHT + 32, y, label)
