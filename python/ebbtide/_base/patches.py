"""Steps in where another library has no hook. A replacement gets the stock function first."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

Replacement = Callable[..., Any]


def wrapped(stock: Callable[..., Any], replacement: Replacement) -> Any:
    return functools.wraps(stock)(lambda *args, **kwargs: replacement(stock, *args, **kwargs))


def replaced(owner: object, name: str, replacement: Replacement) -> AbstractContextManager[object]:
    return mock.patch.object(owner, name, wrapped(getattr(owner, name), replacement))


@functools.cache
def replace_for_good(owner: object, name: str, replacement: Replacement) -> None:
    setattr(owner, name, wrapped(getattr(owner, name), replacement))
