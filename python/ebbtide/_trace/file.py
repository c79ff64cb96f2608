"""The trace file: Chrome's trace-event JSON, with Ebbtide's own tables under one more key."""

import json
import os
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from .. import _native
from .trace import MEMORY_KINDS, Sample, Trace

FORMAT_VERSION = 1
_KEY = "ebbtide"
# Several times the largest step that the scheduler records.
_MAX_FILE_BYTES = 2**30
_PHASE_TRACK, _STALL_TRACK = 1, 2

_Event = dict[str, Any]


def write_trace(trace: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    step = Trace.from_data(trace)
    # Perfetto may stop at the first key that it does not know, so ours comes last.
    document = {
        "traceEvents": list(_events(step)),
        _KEY: {"version": FORMAT_VERSION, **vars(step)},
    }
    Path(path).write_text(json.dumps(document, separators=(",", ":")) + "\n", encoding="ascii")


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """Raises ValueError for a file that is foreign, damaged or too new, and OSError as usual."""
    section = _read_section(Path(path))
    version = section.get("version")
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"{path} is a trace of format version {version}, and this Ebbtide reads up to "
            f"{FORMAT_VERSION}: upgrade Ebbtide"
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError("it has no format version")
        trace = Trace.from_data(section)
        _native.plan_need(trace.tables)
    except ValueError as problem:
        raise ValueError(f"{path} is damaged: {problem}") from None
    return trace


def _read_section(path: Path) -> dict[str, Any]:
    foreign = ValueError(f"{path} is not an Ebbtide trace: write one with Session.save_trace()")
    with path.open("rb") as file:
        text = file.read(4096)
        if not text.lstrip().startswith(b"{") or path.stat().st_size > _MAX_FILE_BYTES:
            raise foreign
        text += file.read()
    try:
        section = json.loads(text).get(_KEY)
    except (ValueError, RecursionError) as problem:
        raise ValueError(f"{path} is damaged or cut short: {problem}") from None
    if not isinstance(section, dict):
        raise foreign
    return section


def _events(step: Trace) -> Iterator[_Event]:
    yield {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "Ebbtide"}}
    for track, name in ((_PHASE_TRACK, "step"), (_STALL_TRACK, "stalls")):
        yield {"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": name}}
    for span in step.phase_spans():
        yield _slice(_PHASE_TRACK, span.name, span.start_ns, span.end_ns - span.start_ns)
    for time_ns in (0, step.step_ns):
        yield _counter("memory (MiB)", time_ns, {"budget": step.budget_bytes / 2**20})
    for sample, later in pairwise(step.samples):
        yield from _point_events(sample, later, step.channel)


def _point_events(sample: Sample, later: Sample, channel: str) -> Iterator[_Event]:
    duration_ns = later.start_ns - sample.start_ns
    if duration_ns == 0:
        return
    sizes = dict(zip(MEMORY_KINDS, sample.memory_bytes, strict=True))
    sizes["total"] = sum(sample.memory_bytes)
    yield _counter("memory (MiB)", sample.start_ns, {kind: n / 2**20 for kind, n in sizes.items()})
    rates = {
        "read": (later.read_bytes - sample.read_bytes) / duration_ns,
        "write": (later.written_bytes - sample.written_bytes) / duration_ns,
    }
    yield _counter(f"{channel} (GB/s)", sample.start_ns, rates)
    if sample.stall_ns:
        yield _slice(_STALL_TRACK, "stall", sample.start_ns, min(sample.stall_ns, duration_ns))


def _slice(track: int, name: str, start_ns: int, duration_ns: int) -> _Event:
    times_us = {"ts": start_ns / 1000, "dur": duration_ns / 1000}
    return {"ph": "X", "pid": 1, "tid": track, "name": name, **times_us}


def _counter(name: str, time_ns: int, values: dict[str, float]) -> _Event:
    rounded = {key: round(value, 3) for key, value in values.items()}
    return {"ph": "C", "pid": 1, "name": name, "ts": time_ns / 1000, "args": rounded}
