"""Pages gradients for the parts of DDP and of pipelines that write to all of them in turn."""

from typing import Any

from .._base import torch_private
from .._pager.pager import Pager


class PagedOperators(torch_private.DispatchMode):
    """Holds the first argument of each operator that writes to it."""

    def __init__(self, pager: Pager) -> None:
        torch_private.DispatchMode.__init__(self)
        self._pager = pager

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not (torch_private.schema(func).is_mutable and self._pager.memory.is_movable(args[0])):
            return func(*args, **(kwargs or {}))
        with self._pager.holding(args[:1], write=True, key=id(func)):
            return func(*args, **(kwargs or {}))
