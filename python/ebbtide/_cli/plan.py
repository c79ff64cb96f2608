"""Predict a recorded step at another memory budget or disk speed.

The prediction is the planner's, replayed by its simulator. Nothing is trained.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

from .. import _native
from .._base.errors import BudgetError
from .._base.sizes import format_size, parse_size
from .._trace.advice import PLANNED_SHARE_OF_RAM
from .._trace.file import read_trace
from .._trace.trace import PHASES, Tier, Trace, packed


class _Setting(NamedTuple):
    budget_bytes: int
    ram_budget_bytes: int
    disk: Tier


class _Outcome(NamedTuple):
    step_ns: int
    stall_ns_by_phase: tuple[int, ...]
    peak_bytes: int
    read_bytes: int
    written_bytes: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, help="a file from Session.save_trace()")
    parser.add_argument("--memory", metavar="SIZE", help="such as 1GiB (default: as recorded)")
    parser.add_argument("--device-memory", metavar="SIZE", help="the same, for a GPU's trace")
    parser.add_argument("--disk-speed", metavar="RATE", help="such as 2GB/s (default: as recorded)")


def run(options: argparse.Namespace) -> int:
    trace = read_trace(options.trace)
    recorded = _Setting(trace.budget_bytes, trace.ram_budget_bytes, trace.tiers[-1])
    asked = _changed(recorded, options, trace.is_of_device)
    least_bytes, phase = _least_budget(trace)
    least = f"{-(-least_bytes // 2**20)}MiB"
    if asked.budget_bytes < least_bytes:
        raise BudgetError(
            f"{format_size(asked.budget_bytes)} is too little for this step: the least budget is "
            f"--{'device-' * trace.is_of_device}memory {least}, which its {phase} needs"
        )
    columns = [
        _cells(trace, "recorded", recorded, _measured(trace)),
        _cells(trace, "predicted", asked, _predicted(trace, asked)),
    ]
    for label in columns[0]:
        print(f"{label:<19}" + "".join(f"{column[label]:>13}" for column in columns))
    print(f"\nThe least budget is {least}, which the {phase} needs.")
    return 0


def _changed(setting: _Setting, options: argparse.Namespace, is_of_device: bool) -> _Setting:
    if options.memory is not None:
        setting = setting._replace(ram_budget_bytes=parse_size(options.memory, name="--memory"))
    if options.device_memory is not None:
        if not is_of_device:
            raise ValueError("--device-memory needs the trace of a session with device_memory")
        size_bytes = parse_size(options.device_memory, name="--device-memory")
        setting = setting._replace(budget_bytes=size_bytes)
    elif not is_of_device:
        setting = setting._replace(budget_bytes=setting.ram_budget_bytes)
    if options.disk_speed is not None:
        rate = _parse_rate(options.disk_speed)
        disk = setting.disk._replace(read_bytes_per_s=rate, write_bytes_per_s=rate)
        setting = setting._replace(disk=disk)
    return setting


def _parse_rate(text: str) -> int:
    size = text.strip().removesuffix("/s")
    # A bare 2 would be two bytes a second, and Gb/s is as likely to mean bits.
    if not size[-1:].isalpha() or "/" in size or size.endswith(("Gb", "Mb", "ps")):
        raise ValueError(f'--disk-speed={text!r} is not a rate in bytes: write it as "2GB/s"')
    return parse_size(size, name="--disk-speed")


def _reserve_bytes(trace: Trace) -> int:
    return max(trace.budget_bytes - trace.tiers[0].capacity_bytes, 0)


def _least_budget(trace: Trace) -> tuple[int, str]:
    need_bytes, point = _native.plan_need(trace.tables)
    return need_bytes + _reserve_bytes(trace), PHASES[trace.points[point].phase]


def _measured(trace: Trace) -> _Outcome:
    end = trace.samples[-1]
    stalls_ns = trace.stall_ns_by_phase()
    return _Outcome(trace.step_ns, stalls_ns, trace.peak_bytes, end.read_bytes, end.written_bytes)


def _predicted(trace: Trace, setting: _Setting) -> _Outcome:
    tiers = [*trace.tiers[:-1], setting.disk]
    tiers[0] = tiers[0]._replace(capacity_bytes=setting.budget_bytes - _reserve_bytes(trace))
    if trace.is_of_device:
        more_bytes = (setting.ram_budget_bytes - trace.ram_budget_bytes) * PLANNED_SHARE_OF_RAM
        ram = tiers[1]
        tiers[1] = ram._replace(capacity_bytes=max(ram.capacity_bytes + int(more_bytes), 0))
        tiers[2] = setting.disk._replace(  # what the disk holds crosses the link as well
            read_bytes_per_s=min(setting.disk.read_bytes_per_s, ram.read_bytes_per_s),
            write_bytes_per_s=min(setting.disk.write_bytes_per_s, ram.write_bytes_per_s),
        )
    options = packed("tiers", tiers), trace.margin_bytes, trace.strategy
    return _Outcome(*_native.plan_forecast(trace.tables, options))


def _cells(trace: Trace, heading: str, setting: _Setting, outcome: _Outcome) -> dict[str, str]:
    stalls_ns = zip(PHASES, outcome.stall_ns_by_phase, strict=True)
    return {
        "": heading,
        "budget": format_size(setting.budget_bytes),
        **({"RAM budget": format_size(setting.ram_budget_bytes)} if trace.is_of_device else {}),
        "disk read speed": f"{setting.disk.read_bytes_per_s / 1e9:.3g} GB/s",
        "disk write speed": f"{setting.disk.write_bytes_per_s / 1e9:.3g} GB/s",
        "step time": _format_time(outcome.step_ns),
        **{f"stalled in {phase}": _format_time(stall_ns) for phase, stall_ns in stalls_ns},
        "peak memory": format_size(outcome.peak_bytes),
        "read": format_size(outcome.read_bytes),
        "written": format_size(outcome.written_bytes),
    }


def _format_time(time_ns: int) -> str:
    return f"{time_ns / 1e9:.3f} s"
