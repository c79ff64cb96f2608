"""The cross entropy of a linear head, which never holds more than a slice of the logits."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._pager import paging

Elementwise = Callable[[Tensor], Tensor]

# Of fp32 logits. PyTorch's operator works in place, but passes over the whole head for each slice.
# Ours holds a few copies of a slice, and passes over the head once.
_PYTORCHS_SLICE_BYTES = 128 << 20
_OWN_SLICE_BYTES = 16 << 20
_FEWEST_COLUMNS = 1024


class Head(NamedTuple):
    """The logits are `hidden @ weight.T + bias` in the type of `hidden`, and then the `steps`."""

    weight: Tensor
    bias: Tensor | None
    steps: Sequence[Elementwise]


def summed_cross_entropy(hidden: Tensor, head: Head, labels: Tensor) -> Tensor:
    """For N x H `hidden` and N `labels`, none of which is ignored."""
    vocabulary = len(head.weight)
    if ((labels < 0) | (labels >= vocabulary)).any():
        raise IndexError(f"a label is out of the range 0..{vocabulary - 1}")
    with (
        paging.resident(head.weight, *(() if head.bias is None else (head.bias,))),
        torch.autocast(hidden.device.type, enabled=False),
    ):
        if _suits_pytorchs_operator(hidden, head):
            total = _through_pytorch(hidden, head, labels)
        else:
            total = _ByColumns.apply(hidden, head.weight, head.bias, head.steps, labels)
    if total.grad_fn is not None:
        total.grad_fn.register_prehook(_refuse_second_derivative)
    return total


def _refuse_second_derivative(_: object) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError("a chunked loss has no second derivative: leave create_graph off")


def _suits_pytorchs_operator(hidden: Tensor, head: Head) -> bool:
    """It would round the loss to a half type, and make NaNs of the gradients of a mean of none."""
    is_plain = hidden.dtype == head.weight.dtype == torch.float32 and not head.steps
    exists = hasattr(torch.nn, "LinearCrossEntropyOptions")
    return exists and is_plain and head.bias is None and len(hidden) > 0


def _through_pytorch(hidden: Tensor, head: Head, labels: Tensor) -> Tensor:
    most_rows = max(1, _PYTORCHS_SLICE_BYTES // (4 * len(head.weight)))
    slices = -(-len(hidden) // most_rows)
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=-(-len(hidden) // slices))
    return functional.linear_cross_entropy(
        hidden, head.weight, labels, reduction="sum", options=options
    )


def _column_slices(rows: int, columns: int) -> Iterator[slice]:
    width = max(_FEWEST_COLUMNS, _OWN_SLICE_BYTES // (4 * max(rows, 1)) // 64 * 64)
    return (slice(start, min(start + width, columns)) for start in range(0, columns, width))


def _product(hidden: Tensor, head: Head, columns: slice) -> tuple[Tensor, Tensor]:
    """With the slice of the weight that it was made from."""
    weight = head.weight[columns].to(hidden.dtype)
    bias = None if head.bias is None else head.bias[columns].to(hidden.dtype)
    return functional.linear(hidden, weight, bias), weight


def _logits(product: Tensor, head: Head) -> Tensor:
    for step in head.steps:
        product = step(product)
    return product.to(torch.promote_types(product.dtype, torch.float32))


def _places(labels: Tensor, columns: slice) -> tuple[Tensor, Tensor]:
    """A column of the slice for each label, and whether that is truly the label's."""
    nearest = labels.clamp(columns.start, columns.stop - 1)
    return (nearest - columns.start)[:, None], (nearest == labels)[:, None]


class _ByColumns(torch.autograd.Function):
    """Slices the vocabulary, so that each row of the weight's gradient is one product, rounded
    once. Backward computes the logits again: before it, a gradient scaler's scale is not known."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        steps: Sequence[Elementwise],
        labels: Tensor,
    ) -> Tensor:
        head, log_sums, chosen = Head(weight, bias, steps), [], []
        for columns in _column_slices(len(hidden), len(weight)):
            logits = _logits(_product(hidden, head, columns)[0], head)
            places, is_here = _places(labels, columns)
            chosen.append(logits.gather(1, places).where(is_here, 0))
            log_sums.append(logits.logsumexp(1, keepdim=True))
        log_sum = torch.stack(log_sums).logsumexp(0)
        ctx.steps = steps
        ctx.save_for_backward(hidden, weight, bias, labels, log_sum)
        return (log_sum - torch.stack(chosen).sum(0)).sum()

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor) -> Any:
        hidden, weight, bias, labels, log_sum = ctx.saved_tensors
        head, wanted = Head(weight, bias, ctx.steps), ctx.needs_input_grad
        grad_hidden = log_sum.new_zeros(hidden.shape) if wanted[0] else None
        grad_weight = hidden.new_empty(weight.shape, dtype=weight.dtype) if wanted[1] else None
        grad_bias = hidden.new_empty(bias.shape, dtype=bias.dtype) if wanted[2] else None
        with torch.autocast(hidden.device.type, enabled=False):
            for columns in _column_slices(len(hidden), len(weight)):
                product, part = _product(hidden, head, columns)
                with torch.enable_grad():
                    logits = _logits(product.requires_grad_(), head)
                places, is_here = _places(labels, columns)
                grad_logits = (logits - log_sum).exp_()
                grad_logits.scatter_add_(1, places, -is_here.to(logits.dtype)).mul_(grad_total)
                (grad_product,) = torch.autograd.grad(logits, product, grad_logits)
                if grad_hidden is not None:
                    grad_hidden += grad_product @ part
                if grad_weight is not None:
                    grad_weight[columns] = grad_product.T @ hidden
                if grad_bias is not None:
                    grad_bias[columns] = grad_product.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None
