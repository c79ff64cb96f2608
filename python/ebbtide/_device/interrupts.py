"""Keeps Ctrl-C out of changes that cannot be made twice."""

# `signal` wraps these two in conversions to enums, which cost more than a point of the step does.
from _signal import SIGINT, getsignal, signal  # type: ignore[import-not-found]
from threading import get_ident, main_thread
from typing import Any, Self


class Uninterrupted:
    """SIGINT's handler runs at the end of the `with` block, if the signal comes meanwhile."""

    _handler: Any = None
    _deferred: tuple[object, ...] = ()

    def __enter__(self) -> Self:
        if get_ident() == main_thread().ident and callable(handler := getsignal(SIGINT)):
            self._handler = handler
            signal(SIGINT, self._defer)
        return self

    def _defer(self, *details: object) -> None:
        self._deferred = details

    def heed(self) -> None:
        """Run the handler now, if the signal has come: this is a safe place to stop."""
        deferred, self._deferred = self._deferred, ()
        if deferred:
            self._handler(*deferred)

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            signal(SIGINT, self._handler)
            self.heed()
