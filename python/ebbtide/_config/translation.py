"""What another tool's settings come to, and the checks of values that the tools share."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from .._pager.policy import Policy


@dataclass(frozen=True)
class Translation:
    policy: Policy
    unused: list[str]  #: the names, as the user knows them, of the settings with no effect
    session: dict[str, Any] = field(default_factory=dict)  #: arguments of Session
    origins: dict[str, str] = field(default_factory=dict)  #: the setting that each came from


def count(name: str, value: object, *, least: int) -> int:
    if isinstance(value, float) and value.is_integer():  # such as 1e6
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; it is {value!r}")
    return value


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; it is {value!r}")
    return value
