"""Steps in where transformers has no hook, below the methods that a subclass may override."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._base.errors import Error


@contextmanager
def replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Inside, this thread's calls of a function go to `replacement`, with that function first."""
    stock = getattr(owner, name, None)
    if stock is None:
        raise Error(
            f"ebbtide.hf.Trainer does not fit this release of {owner.__name__}, which has no "
            f"{name}. Upgrade Ebbtide, or pass ebbtide.AdamW to the stock Trainer"
        )
    thread: int | None = threading.get_ident()

    @functools.wraps(stock)
    def function(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return stock(*args, **kwargs)
        return replacement(stock, *args, **kwargs)

    try:
        setattr(owner, name, function)
        yield
    finally:
        thread = None  # a module that was imported meanwhile may have kept the function
        setattr(owner, name, stock)
