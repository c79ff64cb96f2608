"""Has a language model's head defer its logits, in the calls that are made for their loss."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from .._base import torch_private
from .._base.errors import Error
from ._deferred_logits import Deferral


@dataclass
class _Chunking:
    """Kept on the model and not in a closure, so that a copy of the model gets its own."""

    inner_forward: Callable[..., Any] | None
    """What other code had put in place of the class's."""
    labels_position: int
    covers_evaluation: bool = False


def chunk_loss(model: nn.Module) -> None:
    """Make a causal language model of transformers compute its training loss in slices.

    A call in training mode, with gradients and `labels`, then returns no usable logits. Every other
    call is as before. `model` may be wrapped by PEFT, DDP or `torch.compile`.

    Raises:
        ebbtide.Error: The loss cannot be reproduced. What depends on the model's code is found
            only by the first such call.
    """
    inner = _language_model(model)
    _sliceable_head(inner)
    if _is_chunked(inner):
        return
    names = list(inspect.signature(type(inner).forward).parameters)[1:]
    if "labels" not in names:
        raise Error(f"chunk_loss needs a model that takes labels, unlike {type(inner).__name__}")
    vars(inner)["_ebbtide_chunking"] = _Chunking(vars(inner).get("forward"), names.index("labels"))

    # Not hooks, since PEFT calls `forward` itself. The Trainer picks its columns by the signature.
    @functools.wraps(getattr(inner.forward, "__func__", type(inner).forward))
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, args, kwargs)

    inner.forward = types.MethodType(forward, inner)


@contextmanager
def evaluating_in_chunks(model: nn.Module) -> Iterator[None]:
    """For a caller that will read only the loss."""
    chunk_loss(model)
    chunking: _Chunking = vars(_language_model(model))["_ebbtide_chunking"]
    chunking.covers_evaluation = True
    try:
        yield
    finally:
        chunking.covers_evaluation = False


def _is_chunked(model: nn.Module) -> bool:
    """Unpickling puts the class's forward back, and so does Accelerate's unwrapping."""
    stock = type(model).forward
    is_stock = getattr(model.forward, "__func__", None) in (stock, inspect.unwrap(stock))
    return "_ebbtide_chunking" in vars(model) and not is_stock


def _language_model(model: nn.Module) -> Any:
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            return module
    raise Error(f"chunk_loss needs a model of transformers, not {type(model).__name__}")


def _sliceable_head(model: Any) -> nn.Linear:
    head = model.get_output_embeddings()
    if head is None:
        cause = "it has no language-model head"
    elif type(head) is not nn.Linear:
        cause = f"its head is a {type(head).__module__}.{type(head).__name__}, not an nn.Linear"
    elif _has_hooks(head):
        cause = "its head has hooks, which would expect the whole logits"
    else:
        return head
    raise Error(f"chunk_loss cannot reproduce the loss of this {type(model).__name__}: {cause}")


def _has_hooks(module: nn.Module) -> bool:
    tables = *torch_private.forward_hooks(module), *torch_private.backward_hooks(module)
    return "forward" in vars(module) or any(tables)


def _forward(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    chunking: _Chunking = vars(model)["_ebbtide_chunking"]
    stock = chunking.inner_forward or types.MethodType(type(model).forward, model)
    position = chunking.labels_position
    labels = args[position] if position < len(args) else kwargs.get("labels")
    trains = model.training and torch.is_grad_enabled()
    if labels is None or not (trains or chunking.covers_evaluation):
        return stock(*args, **kwargs)
    deferral = _begin(model)
    try:
        return stock(*args, **kwargs)
    finally:
        _end(deferral)


@torch_private.disable_dynamo
def _begin(model: nn.Module) -> Deferral:
    deferral = Deferral(_sliceable_head(model))  # again: an adapter may have come since
    vars(deferral.head)["forward"] = deferral.forward
    return deferral


@torch_private.disable_dynamo
def _end(deferral: Deferral) -> None:
    deferral.is_over = True
    del vars(deferral.head)["forward"]
