"""Steps in where transformers has no hook, below the methods that a subclass may override."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._base import patches
from .._base.errors import Error


@contextmanager
def replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Inside, this thread's calls of a function go to `replacement`, with that function first."""
    if not hasattr(owner, name):
        raise Error(
            f"ebbtide.hf.Trainer does not fit this release of {owner.__name__}, which has no "
            f"{name}. Upgrade Ebbtide, or pass ebbtide.AdamW to the stock Trainer"
        )
    thread: int | None = threading.get_ident()

    def on_this_thread(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return stock(*args, **kwargs)
        return replacement(stock, *args, **kwargs)

    try:
        with patches.replaced(owner, name, on_this_thread):
            yield
    finally:
        thread = None  # a module that was imported meanwhile may have kept the function
