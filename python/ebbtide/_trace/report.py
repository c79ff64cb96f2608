"""What a session did with its budget."""

import functools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from .._base.sizes import format_size

#: The fields of a `Report` that come from the memory in which the model computes.
OF_THE_STEPS = (
    *("steps", "planned"),
    *("last_step_seconds", "last_step_stall_seconds", "last_step_written_bytes"),
)
_DAY_SECONDS = 24 * 60 * 60


@dataclass(frozen=True, kw_only=True)
class RoleReport:
    """The movable bytes of one role. Tensors under 32 KiB never move, and are not counted."""

    resident_bytes: int
    peak_resident_bytes: int
    disk_bytes: int  #: on disk alone
    peak_disk_bytes: int
    total_bytes: int  #: all that ever had this role
    read_bytes: int
    written_bytes: int


@dataclass(frozen=True, kw_only=True)
class DeviceRoleReport:
    """The bytes of one role of a model on a device. A copy counts wherever there is one."""

    device_bytes: int
    peak_device_bytes: int
    pinned_bytes: int
    peak_pinned_bytes: int
    disk_bytes: int
    peak_disk_bytes: int
    to_host_bytes: int
    to_device_bytes: int
    mapped_bytes: int  #: updated by the device in host memory, so crossing the link both ways
    written_bytes: int
    read_bytes: int


@dataclass(frozen=True, kw_only=True)
class DeviceReport:
    """What a session did with `device_memory`."""

    name: str
    budget_bytes: int
    peak_bytes: int  #: allocated by PyTorch
    peak_reserved_bytes: int  #: that, and PyTorch's cache
    margin_bytes: int  #: kept free, with what the cache was found to waste
    needed_bytes: int  #: a budget that would do for what has run
    pinned_bytes: int
    peak_pinned_bytes: int
    peak_pageable_bytes: int  #: of that, what the driver refused to pin
    swap_bytes: int
    steps: int
    stall_seconds: float  #: that the device has spent waiting for transfers
    missed_bytes: int  #: fetched at their use, which nothing had foreseen
    recomputed_bytes: int = 0  #: of activations that were made again, in place of being kept
    resting_steps: int = 0  #: that moved nothing, and so ran without hooks
    overshoots: int  #: stretches between two hooks that went over the budget
    overshoot_cause: str = ""  #: in words: what could not move in the worst of them
    planned: bool  #: the last step gave a plan
    to_host_bytes_per_second: float  #: measured; 0 until enough has moved
    to_device_bytes_per_second: float
    optimizer_mode: str
    favored_optimizer_mode: str  #: by the measured rates
    activations: DeviceRoleReport
    parameters: DeviceRoleReport
    gradients: DeviceRoleReport
    optimizer_state: DeviceRoleReport

    def _total(self, field: str) -> int:
        return sum(getattr(getattr(self, role), field) for role in _ROLES)

    @property
    def to_host_bytes(self) -> int:
        return self._total("to_host_bytes") + self._total("mapped_bytes")

    @property
    def to_device_bytes(self) -> int:
        return self._total("to_device_bytes") + self._total("mapped_bytes")

    def __str__(self) -> str:
        return _paragraphs(self._summary(), self._table(), self._warnings())

    def _summary(self) -> list[str]:
        down = _moved(self.to_host_bytes, self.to_host_bytes_per_second)
        up = _moved(self.to_device_bytes, self.to_device_bytes_per_second)
        return [
            f"Device   {_peak_and_budget(self)}, on {self.name}",
            f"Reserved peak {format_size(self.peak_reserved_bytes)}, "
            f"margin {format_size(self.margin_bytes)}",
            f"Link     {down} to the host, {up} to the device, "
            f"peak {format_size(self.peak_pinned_bytes)} pinned",
            _disk_line(self._total("written_bytes"), self._total("read_bytes"), self.swap_bytes),
            *_recomputed_line(self),
            f"Stalled  {self.stall_seconds:.1f} s in {self.steps} steps",
        ]

    def _table(self) -> list[str]:
        columns = {
            "on device": "device_bytes",
            "peak": "peak_device_bytes",
            "RAM peak": "peak_pinned_bytes",
            "disk peak": "peak_disk_bytes",
            "to host": "to_host_bytes",
            "to device": "to_device_bytes",
        }
        return _table(self, columns.items())

    def _warnings(self) -> Iterator[str]:
        if self.overshoots:
            yield (
                f"The device's budget was overshot {self.overshoots} times, by what was allocated "
                f"or fetched between two hooks. {self.overshoot_cause}"
            )
        if self.peak_pageable_bytes:
            yield (
                f"The driver refused to pin {format_size(self.peak_pageable_bytes)} of host "
                "memory, which made transfers slower."
            )
        if self.favored_optimizer_mode != self.optimizer_mode:
            yield (
                f'The measured rates favor Policy(optimizer_mode="{self.favored_optimizer_mode}") '
                f'over "{self.optimizer_mode}".'
            )


@dataclass(frozen=True, kw_only=True)
class Advice:
    """The change that would help most, and a step's predicted time without it and with it."""

    change: str
    seconds_before: float
    seconds_after: float

    def __str__(self) -> str:
        return (
            f"What would help most is {self.change}. It is predicted to shorten the step by "
            f"{1 - self.seconds_after / self.seconds_before:.0%}, from {self.seconds_before:.3g} s "
            f"to {self.seconds_after:.3g} s."
        )


@dataclass(frozen=True, kw_only=True)
class Report:
    """Totals since the session opened. Prints as a table."""

    budget_bytes: int
    peak_bytes: int  #: the process's resident size, as seen at hooks and allocations
    needed_bytes: int  #: about the least budget that would do for what has run
    swap_bytes: int  #: disk space set aside now
    steps: int
    stall_seconds: float  #: spent waiting for the disk
    missed_bytes: int  #: fetched at their use, which nothing had foreseen
    recomputed_bytes: int = 0  #: of activations that were made again, in place of being kept
    stray_overshoots: int  #: times that code with no hooks broke the budget on evicted tensors
    overshoot_cause: str = ""  #: in words: what could not move, if the peak was over the budget
    planned: bool  #: the last step gave a plan; else the next one pages on demand
    activations: RoleReport
    parameters: RoleReport
    gradients: RoleReport
    optimizer_state: RoleReport
    #: With `device_memory`. The roles above are then only the tensors on the CPU.
    device: DeviceReport | None = None
    last_step_seconds: float = 0.0  #: from the end of the step before
    last_step_stall_seconds: float = 0.0
    last_step_written_bytes: int = 0  #: to disk

    def _advise(self) -> Advice | None:
        """`with_advice` replaces this on an instance. A field would be in every `asdict`."""
        return None

    @functools.cached_property
    def advice(self) -> Advice | None:
        """If stalls took over a tenth of the last step. It is worked out when it is first read."""
        return self._advise()

    @property
    def written_bytes_per_day(self) -> int:
        """If every step were like the last."""
        steps = _DAY_SECONDS / self.last_step_seconds if self.last_step_seconds else 0
        return round(steps * self.last_step_written_bytes)

    @property
    def read_bytes(self) -> int:
        return self._total("read_bytes")

    @property
    def written_bytes(self) -> int:
        return self._total("written_bytes")

    def _total(self, field: str) -> int:
        parts = (self, self.device) if self.device else (self,)
        return sum(getattr(getattr(part, role), field) for part in parts for role in _ROLES)

    def __str__(self) -> str:
        memory = f"Memory   {_peak_and_budget(self)}"
        if self.device:
            device = self.device
            summary = [memory, *device._summary(), *self._last_step()]
            return _paragraphs(summary, device._table(), device._warnings(), self._warnings())
        summary = [
            memory,
            _disk_line(self.written_bytes, self.read_bytes, self.swap_bytes),
            *_recomputed_line(self),
            f"Stalled  {self.stall_seconds:.1f} s in {self.steps} steps",
            *self._last_step(),
        ]
        columns = [
            ("in RAM", "resident_bytes"),
            ("peak", "peak_resident_bytes"),
            ("on disk", "disk_bytes"),
            ("peak", "peak_disk_bytes"),
            ("written", "written_bytes"),
            ("read", "read_bytes"),
        ]
        return _paragraphs(summary, _table(self, columns), self._warnings())

    def _last_step(self) -> Iterator[str]:
        if self.last_step_seconds:
            yield (
                f"Wear     {format_size(self.last_step_written_bytes)} written in the last step, "
                f"or {format_size(self.written_bytes_per_day)} a day at that rate"
            )

    def _warnings(self) -> Iterator[str]:
        if self.stray_overshoots:
            yield (
                f"The budget was overshot {self.stray_overshoots} times by code that swept over "
                f"evicted tensors. A larger margin would prevent that. {self.overshoot_cause}"
            )
        elif self.peak_bytes > self.budget_bytes:
            yield f"The budget was overshot by memory that cannot be moved. {self.overshoot_cause}"
        if self.steps and not self.planned:
            yield (
                "The last step could not be planned, so tensors move only on demand, which is "
                "slower."
            )
        if self.advice:
            share = min(self.last_step_stall_seconds / self.last_step_seconds, 1)
            yield f"Stalls took {share:.0%} of the last step. {self.advice}"


_ROLES = ("activations", "parameters", "gradients", "optimizer_state")


def _peak_and_budget(report: Report | DeviceReport) -> str:
    least = f" (least: about {format_size(report.needed_bytes)})" if report.needed_bytes else ""
    return (
        f"peak {format_size(report.peak_bytes)}, budget {format_size(report.budget_bytes)}{least}"
    )


def _disk_line(*sizes_bytes: int) -> str:
    return "Disk     {} written, {} read, {} of swap space".format(*map(format_size, sizes_bytes))


def _recomputed_line(report: Report | DeviceReport) -> list[str]:
    size = format_size(report.recomputed_bytes)
    return [f"Remade   {size} of activations, by recomputing"] if report.recomputed_bytes else []


def _moved(size_bytes: int, bytes_per_second: float) -> str:
    rate = f" at {format_size(int(bytes_per_second))}/s" if bytes_per_second else ""
    return format_size(size_bytes) + rate


def _table(report: Report | DeviceReport, columns: Collection[tuple[str, str]]) -> list[str]:
    """A row for each role. A column is a heading and the name of a field."""
    rows = [["", *(heading for heading, _ in columns)]]
    for role in _ROLES:
        sizes = (getattr(getattr(report, role), field) for _, field in columns)
        rows.append([role.replace("_", " "), *map(format_size, sizes)])
    return [f"{row[0]:<15}" + "".join(f"{cell:>11}" for cell in row[1:]) for row in rows]


def _paragraphs(*paragraphs: Iterable[str]) -> str:
    return "\n\n".join(filter(None, map("\n".join, paragraphs)))


_Kind = TypeVar("_Kind", Report, DeviceReport, RoleReport, DeviceRoleReport)

#: The scheduler's names, where they differ.
_COUNTED_AS = {
    RoleReport: {"resident_bytes": "ram_bytes", "peak_resident_bytes": "peak_ram_bytes"},
    DeviceRoleReport: {"pinned_bytes": "ram_bytes", "peak_pinned_bytes": "peak_ram_bytes"},
    Report: {"stray_overshoots": "overshoots"},
}


def from_counts(kind: type[_Kind], counts: dict[str, Any], **known: Any) -> _Kind:
    """One of these views of the scheduler's report, which has the counts of all."""
    role_kind: Any = RoleReport if kind is Report else DeviceRoleReport
    for role, its_counts in zip(_ROLES, counts.get("roles", ()), strict=False):
        known[role] = from_counts(role_kind, its_counts)
    counts = counts | {ours: counts[theirs] for ours, theirs in _COUNTED_AS.get(kind, {}).items()}
    return kind(**{f.name: counts[f.name] for f in fields(kind) if f.name in counts} | known)
