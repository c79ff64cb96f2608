"""Lets a strict `torch.export` trace a model whose weights are paged on a device."""

import functools
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any
from unittest import mock

from torch import nn
from torch.export import _trace

if TYPE_CHECKING:
    from .._hooks.tracker import Tracker


def let_export_see_parameters(tracker: "Tracker", undo: ExitStack) -> None:
    """They are held meanwhile: a whole graph cannot break at a gate, and the tracer copies them."""
    stock = _trace._export_to_torch_ir

    @functools.wraps(stock)
    def trace(f: Any, *args: Any, **kwargs: Any) -> Any:
        weights = list(f.parameters()) if isinstance(f, nn.Module) else []
        with tracker.holding(weights, write=True):
            return stock(f, *args, **kwargs)

    undo.enter_context(mock.patch.object(_trace, "_export_to_torch_ir", trace))
