"""The trace of one step: the planner's input, and what was measured at each point."""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

# In the order of the C enums.
PHASES = ("forward", "backward", "update")
FORWARD, BACKWARD, UPDATE = range(3)
MEMORY_KINDS = ("unmovable", "activations", "parameters", "gradients", "optimizer state")


# The C structs of the tables.
_LAYOUTS = {"tiers": "Qddd", "points": "QQI0Q", "pieces": "QII", "uses": "5I", "samples": "10Q"}


class Tier(NamedTuple):
    capacity_bytes: int
    read_bytes_per_s: float
    write_bytes_per_s: float
    handling_ns_per_byte: float


class Point(NamedTuple):
    compute_ns: int
    unmovable_bytes: int
    phase: int


class Piece(NamedTuple):
    size_bytes: int
    role: int
    placement: int


class Use(NamedTuple):
    piece: int
    first_point: int
    last_point: int
    access: int
    fetch_point: int


class Sample(NamedTuple):
    """The start of a point. Time and traffic count from the start of the step."""

    start_ns: int
    stall_ns: int
    read_bytes: int
    written_bytes: int
    unmovable_bytes: int
    activation_bytes: int
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int

    @property
    def memory_bytes(self) -> tuple[int, ...]:
        """One size for each of MEMORY_KINDS."""
        return self[4:]


class Recomputed(NamedTuple):
    point: int
    size_bytes: int


class Span(NamedTuple):
    name: str
    start_ns: int
    end_ns: int


@dataclass(frozen=True)
class Trace:
    budget_bytes: int
    margin_bytes: int
    strategy: int
    tiers: list[Tier]
    points: list[Point]
    pieces: list[Piece]
    uses: list[Use]
    samples: list[Sample]  # one for each point, and one for the end of the step
    ram_budget_bytes: int  # on a GPU, `budget_bytes` is the device's
    recomputed: list[Recomputed]

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Trace":
        """From plain numbers and rows, as the binding and trace files hold them.

        Raises ValueError if they have another shape. The planner checks what they mean.
        """
        ram_budget = "ram_budget_bytes" if "ram_budget_bytes" in data else "budget_bytes"
        trace = cls(
            budget_bytes=_count(data, "budget_bytes"),
            margin_bytes=_count(data, "margin_bytes"),
            strategy=_count(data, "strategy"),
            tiers=_table(data, "tiers", Tier),
            points=_table(data, "points", Point),
            pieces=_table(data, "pieces", Piece),
            uses=_table(data, "uses", Use),
            samples=_table(data, "samples", Sample),
            ram_budget_bytes=_count(data, ram_budget),
            recomputed=_table({"recomputed": []} | dict(data), "recomputed", Recomputed),
        )
        if not trace.tiers or not trace.points or len(trace.samples) != len(trace.points) + 1:
            raise ValueError("it lacks tiers, points or samples")
        if any(point.phase >= len(PHASES) for point in trace.points):
            raise ValueError("a point has an unknown phase")
        if any(made.point >= len(trace.points) for made in trace.recomputed):
            raise ValueError("it recomputes at a point that it lacks")
        if any(later.start_ns < sample.start_ns for sample, later in pairwise(trace.samples)):
            raise ValueError("its time runs backward")
        return trace

    @property
    def is_of_device(self) -> bool:
        """Then the tiers are a device, pinned RAM and disk, and the traffic is that of the link."""
        return len(self.tiers) > 2

    @property
    def channel(self) -> str:
        return "link" if self.is_of_device else "disk"

    @property
    def tables(self) -> tuple[bytes, ...]:
        """For the planner."""
        return tuple(packed(name, getattr(self, name)) for name in ("points", "pieces", "uses"))

    @property
    def step_ns(self) -> int:
        return self.samples[-1].start_ns

    @property
    def peak_bytes(self) -> int:
        return max(sum(sample.memory_bytes) for sample in self.samples[:-1])

    def stall_ns_by_phase(self) -> tuple[int, ...]:
        stalls_ns = [0] * len(PHASES)
        for point, sample in zip(self.points, self.samples, strict=False):
            stalls_ns[point.phase] += sample.stall_ns
        return tuple(stalls_ns)

    def phase_spans(self) -> list[Span]:
        """Forward, backward and update, in time. An update inside a forward is part of that."""
        spans: list[Span] = []
        for point, (sample, later) in zip(self.points, pairwise(self.samples), strict=True):
            name = PHASES[point.phase]
            if spans and spans[-1].name.startswith("forward") and point.phase != BACKWARD:
                name = "forward and update" if point.phase == UPDATE else spans[-1].name
            elif not spans or spans[-1].name != name:
                spans.append(Span(name, sample.start_ns, later.start_ns))
            spans[-1] = Span(name, spans[-1].start_ns, later.start_ns)
        return spans


def packed(table: str, rows: Iterable[tuple[float, ...]]) -> bytes:
    try:
        return b"".join(struct.pack(_LAYOUTS[table], *row) for row in rows)
    except struct.error:
        raise ValueError(f"a number among the {table} is too large") from None


def unpacked(step: dict[str, Any]) -> dict[str, Any]:
    """The scheduler's last step, with its tables as a trace file has them."""
    tables = {name: list(struct.iter_unpack(_LAYOUTS[name], step[name])) for name in _LAYOUTS}
    origin, samples, start_ns = Sample(*tables["samples"][0][:-1]), [], 0
    tables["recomputed"] = [(i, row[-1]) for i, row in enumerate(tables["samples"]) if row[-1]]
    for duration_ns, stall_ns, read_bytes, written_bytes, *sizes, _ in tables["samples"]:
        traffic = read_bytes - origin.read_bytes, written_bytes - origin.written_bytes
        samples.append((start_ns, stall_ns, *traffic, *sizes))
        start_ns += duration_ns
    return step | tables | {"samples": [*samples, samples[-1]]}  # the last point takes no time


def _is_number(value: object, kind: type) -> bool:
    return type(value) in (int, kind) and 0 <= value < 2**64  # type: ignore[operator]


def _count(data: Mapping[str, Any], name: str) -> int:
    if not _is_number(data.get(name), int):
        raise ValueError(f"{name} is missing, or not a plausible number")
    return int(data[name])


def _table(data: Mapping[str, Any], name: str, row_type: Any) -> list[Any]:
    rows = data.get(name)
    if not isinstance(rows, list):
        raise ValueError(f"the table of {name} is missing")
    kinds = list(row_type.__annotations__.values())
    for index, row in enumerate(rows):
        has_shape = isinstance(row, list | tuple) and len(row) == len(kinds)
        if not has_shape or not all(map(_is_number, row, kinds)):
            raise ValueError(f"row {index} of {name} is not {len(kinds)} plausible numbers")
    return [row_type(*row) for row in rows]
