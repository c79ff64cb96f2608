"""transformers' `save_pretrained` takes the address of every weight, to find the tied ones. That
would hold them all on the device, so it is given copies on the CPU."""

import contextlib
import contextvars
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._base.patches import replace_for_good
from .._base.tensors import Layout
from .blocks import block_of
from .gate import copy_on_host

_needs_copies = contextvars.ContextVar("needs_copies", default=True)


@contextlib.contextmanager
def without_copies() -> Iterator[None]:
    """For a caller that has seen to it that no address is taken."""
    token = _needs_copies.set(False)
    try:
        yield
    finally:
        _needs_copies.reset(token)


def wrap_saving() -> None:
    """For good, since paged tensors outlive sessions."""
    if owner := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        replace_for_good(owner, "save_pretrained", _save_pretrained)


def _save_pretrained(stock: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    blocks = filter(None, map(block_of, model.parameters()))
    if not _needs_copies.get() or all(block.contents.address for block in blocks):
        return stock(model, *args, **kwargs)
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    state = call.arguments.get("state_dict")
    call.arguments["state_dict"] = _on_host(model.state_dict() if state is None else state)
    return stock(*call.args, **call.kwargs)


def _on_host(state: Mapping[str, Any]) -> dict[str, Any]:
    """Tied weights share their copy."""
    copies: dict[object, torch.Tensor] = {}
    result = dict(state)
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and (block := block_of(value)):
            key = (block, Layout.of(value))
            if key not in copies:
                copies[key] = copy_on_host(value)
            result[name] = copies[key]
    return result
