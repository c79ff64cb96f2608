"""Sizes and counts, to and from what people type and read."""

import math
import re
from fractions import Fraction

from .. import _native
from .launchers import local_rank_count

_MAX_BYTES = 2**63 - 1
_DEFAULT_PERCENT = 80
_LEAST_BUDGET_BYTES = 128 << 20  # importing PyTorch takes more

_UNIT_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SIZE = re.compile(
    r"(?P<number>[+-]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e[+-]?\d{1,3})?)\s*(?P<unit>[a-z]*|%)",
    re.ASCII,
)
_EXAMPLES = 'such as "2GiB", "1.5 GB", "512M" or "80%"'


def parse_size(
    value: int | float | str, *, name: str, allow_zero: bool = False, whole_bytes: int | None = None
) -> int:
    """The bytes that `value` stands for, rounded down. Errors call it `name`.

    GB is 10**9; GiB and a bare G are 2**30; case does not matter. A percentage is of
    `whole_bytes`. By default that is the machine's memory, or the container's limit if that is
    lower, shared evenly among the ranks that a launcher has started on this machine.
    """
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise TypeError(
            f"{name} must be a number of bytes or text {_EXAMPLES}, not {type(value).__name__}"
        )
    try:
        size = _from_text(value, whole_bytes) if isinstance(value, str) else _from_number(value)
        _check_range(size, allow_zero)
    except ValueError as problem:
        # Python refuses to print a number of thousands of digits.
        shown = "..." if isinstance(value, int) and value.bit_length() > 256 else repr(value)
        raise ValueError(f"{name}={shown} {problem}") from None
    return int(size)


def parse_budget(memory: int | float | str | None) -> int:
    """The bytes of a session's `memory`. One that can never be met most likely lacks its unit."""
    if memory is None:
        return _native.available_memory(local_rank_count()) * _DEFAULT_PERCENT // 100
    budget_bytes = parse_size(memory, name="memory")
    if budget_bytes < _LEAST_BUDGET_BYTES:
        raise ValueError(
            f"memory={memory!r} is only {format_size(budget_bytes)}, and no process with PyTorch "
            f"fits in less than {format_size(_LEAST_BUDGET_BYTES)}. The budget is for the whole "
            'process, and a number with no unit is bytes: write a size such as "8GiB"'
        )
    return budget_bytes


def check_count(name: str, value: object, *, least: int = 0, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number; it is {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}; it is {value}")
    if most is not None and value > most:
        raise ValueError(f"{name} must be at most {most}; it is {value}")


def format_size(size_bytes: int) -> str:
    """Three or four digits and a binary unit, such as "768 MiB" or "1.46 GiB"."""
    size = float(size_bytes)
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"):  # noqa: B007
        if abs(size) < 1023.5:
            break
        size /= 1024
    return f"{size:.0f} {unit}" if abs(size) >= 100 else f"{size:.3g} {unit}"


def _check_range(size: Fraction, allow_zero: bool) -> None:
    if size < 0:
        raise ValueError(f"is negative: give a size {_EXAMPLES}")
    if size < 1 and not (size == 0 and allow_zero):
        raise ValueError(f"is less than one byte: give a size {_EXAMPLES}")
    if size > _MAX_BYTES:
        raise ValueError(f"is more than any machine holds: give a size {_EXAMPLES}")


def _from_number(number: float | Fraction) -> Fraction:
    if isinstance(number, float) and not math.isfinite(number):
        raise ValueError(f"is not finite: give a size {_EXAMPLES}")
    size = Fraction(number)
    # Whoever writes 0.8 or 1.5 means a share or a unit; 0.8 * total_bytes is fine.
    if 0 < size < 1024 and size.denominator != 1:
        raise ValueError(f"is not a whole number of bytes: add a unit, {_EXAMPLES}")
    return size


def _from_text(text: str, whole_bytes: int | None) -> Fraction:
    if "," in text:
        raise ValueError(
            'is ambiguous: write a point for decimals ("1.5GB"), and nothing between thousands '
            '("1500MB")'
        )
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise ValueError(f"is not a size: give a number and a unit, {_EXAMPLES}")
    number, unit = Fraction(match["number"]), match["unit"]
    if unit == "%":
        if number > 100:
            raise ValueError('is more than all memory: give at most "100%"')
        if whole_bytes is None:
            whole_bytes = _native.memory_limit(local_rank_count())
        return number * whole_bytes / 100
    if unit not in _UNIT_BYTES:
        raise ValueError("has an unknown unit: use B, KiB, MiB, GiB, TiB, kB, MB, GB, TB or %")
    return number * _UNIT_BYTES[unit] if unit else _from_number(number)
