"""What a head returns in place of logits, so that the model's own code still defines the loss.

It notes what is done to it, up to the cross entropy. Whatever cannot be done to one slice at a time
raises, so no list of models is needed, and no loss comes out differently.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._base import torch_private
from .._base.errors import Error
from .._base.tensors import is_ordinary
from ._sliced_loss import Elementwise, Head, summed_cross_entropy


class NeedsLogitsError(Error, AttributeError):
    """Also an AttributeError, for wrappers that look through a model's outputs with `hasattr`."""


def _refuse(use: str) -> NoReturn:
    raise NeedsLogitsError(
        f"chunk_loss never holds the whole logits, but the model or its caller uses {use} of "
        "them. Train this model without chunk_loss, or get logits from a call without labels"
    )


def _refusing(use: str) -> Callable[..., NoReturn]:
    return lambda *_: _refuse(use)


@dataclass(eq=False)
class Deferral:
    """One forward of a model. After it, the head's weights may change."""

    head: nn.Linear
    is_over: bool = False

    @torch_private.disable_dynamo
    def forward(self, hidden: Tensor) -> "DeferredLogits":
        """In place of the head's."""
        weight, device = self.head.weight, hidden.device.type
        if not is_ordinary(weight):
            raise Error(f"chunk_loss cannot slice a head whose weight is a {type(weight).__name__}")
        if torch.is_autocast_enabled(device) and weight.dtype != torch.float64:
            hidden = hidden.to(torch.get_autocast_dtype(device))
        elif hidden.dtype != weight.dtype:
            raise TypeError(f"the head is {weight.dtype}, but its input is {hidden.dtype}")
        return DeferredLogits(self, hidden, Head(weight, self.head.bias, ()), hidden.dtype)


class DeferredLogits:
    """Not a dataclass, in which DDP and FSDP would take the head's weights for outputs."""

    def __init__(self, deferral: Deferral, hidden: Tensor, head: Head, dtype: torch.dtype) -> None:
        self._deferral, self._hidden, self._head, self._type = deferral, hidden, head, dtype

    def __repr__(self) -> str:
        return f"<logits of the shape {list(self.shape)}, which chunk_loss has not computed>"

    @property
    def device(self) -> torch.device:
        return self._hidden.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._hidden.shape[:-1], len(self._head.weight)))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    # What rearranges the rows is done to the head's input.

    def _of_rows(self, hidden: Tensor) -> Self:
        return type(self)(self._deferral, hidden, self._head, self._type)

    def contiguous(self) -> Self:
        return self

    def reshape(self, *shape: Any) -> Self:
        *rows, columns = torch.empty(self.shape, device="meta").reshape(*shape).shape
        if columns != self.shape[-1]:
            _refuse("a reshaping of the columns")
        return self._of_rows(self._hidden.reshape(*rows, self._hidden.shape[-1]))

    view = reshape

    def __getitem__(self, index: Any) -> Self:
        parts = index if isinstance(index, tuple) else (index,)
        is_basic = all(part is ... or type(part) in (int, slice) for part in parts)
        reaches_columns = is_basic and (... in parts or len(parts) >= self._hidden.ndim)
        if not is_basic or (reaches_columns and parts[-1] not in (..., slice(None))):
            _refuse("a selection")
        return self._of_rows(self._hidden[index])

    # What treats each logit alike is done to each slice.

    def _then(self, step: Elementwise, dtype: torch.dtype | None = None) -> Self:
        head = self._head._replace(steps=(*self._head.steps, step))
        return type(self)(self._deferral, self._hidden, head, dtype or self._type)

    def to(self, dtype: object = None, *others: object, **more: object) -> Self:
        if others or more or not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            _refuse("a conversion")
        return self if dtype == self._type else self._then(lambda logits: logits.to(dtype), dtype)

    def __mul__(self, factor: object) -> Self:
        if not isinstance(factor, int | float):
            _refuse("a product with a tensor")
        return self._then(lambda logits: logits * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: object) -> Self:
        if not isinstance(divisor, int | float):
            _refuse("a quotient by a tensor")
        return self._then(lambda logits: logits / divisor)

    def tanh(self) -> Self:
        return self._then(torch.tanh)

    def float(self) -> Self:
        return self.to(torch.float32)

    @torch_private.disable_dynamo
    def _cross_entropy(
        self,
        target: Tensor,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: object = 0,
        **unset: object,
    ) -> Tensor:
        if self._deferral.is_over:
            _refuse("a further loss")
        has_options = label_smoothing or any(value is not None for value in unset.values())
        if has_options or reduction not in ("mean", "sum"):
            _refuse("a smoothed, weighted or unreduced cross entropy")
        if self._hidden.ndim != 2 or target.dtype != torch.int64:
            _refuse("a cross entropy that is not by rows and int64 labels")
        if target.shape != self.shape[:1]:
            raise ValueError(f"{self.shape[0]} rows of logits have {list(target.shape)} labels")
        rows = (target != ignore_index).nonzero()[:, 0]
        total = summed_cross_entropy(self._hidden.index_select(0, rows), self._head, target[rows])
        loss = total / len(rows) if reduction == "mean" else total
        return loss if torch.is_autocast_enabled(self.device.type) else loss.to(self._type)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any, kwargs: Any = None) -> Any:
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        if function is functional.cross_entropy and isinstance(args[0], cls):
            return args[0]._cross_entropy(*args[1:], **kwargs or {})
        _refuse(getattr(function, "__name__", "a function"))

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(f".{name}")

    __add__ = __radd__ = __sub__ = __rsub__ = _refusing("a sum")
    __setitem__ = _refusing("an assignment to some")
