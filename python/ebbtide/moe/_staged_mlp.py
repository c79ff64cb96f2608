"""Runs the experts of one call as a chain of stages: dispatch, each expert in turn, combine.

Each stage is an autograd node whose backward is written by hand. The nodes pass only an empty
ticket, which puts them in order; what they really hand each other lives in the call's `Handoff`.
So one expert's weights and gradients are needed at a time, and one buffer of rows serves all.

An expert's output y = a @ W2 is never kept. The router's gradient needs <g, y>, which equals
<g @ W2^T, a>, and backward computes both of those factors anyway.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.errors import Error
from .._base.ranks import gather
from .._base.tensors import DTYPE_CODES
from .._pager import paging
from . import _buffers, _operators
from ._activation import differentiated
from ._all_to_all import AllToAllHandoff
from ._handoff import Activation, Batch, Handoff
from ._placement import Seating
from ._routing import Routing, lay_out

_SETTINGS = (
    "gradient mode",
    "type of the input",
    "placement of the experts",
    "weights that they share. Start them from one seed, average their gradients, and scale, clip "
    "or skip a step alike on all: a norm of your own, or a GradScaler, sees only the local experts",
)


def _without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type, enabled=False)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        handoff: Handoff,
        tokens: Tensor,
        weights: Tensor,
        row_tokens: Tensor,
        slot_rows: Tensor,
    ) -> Tensor:
        ctx.handoff = handoff
        ctx.save_for_backward(slot_rows)
        shape = len(row_tokens), tokens.shape[1]
        handoff.tokens, handoff.row_tokens = tokens.detach(), row_tokens
        handoff.rows = (
            _buffers.empty(*shape, tokens.dtype) if tokens.is_cpu else tokens.new_empty(shape)
        )
        handoff.begin(backward=False)
        return tokens.new_empty(0)

    @staticmethod
    def backward(ctx: Any, ticket: Tensor) -> Any:
        handoff: Handoff = ctx.handoff
        (slot_rows,) = ctx.saved_tensors
        handoff.finish()
        grad_tokens = grad_weights = None
        if ctx.needs_input_grad[1]:
            grad_tokens = _operators.unpermute(handoff.rows, slot_rows, None)
        if handoff.weights_need_gradient:
            grad_weights = handoff.grad_row_weights[slot_rows]
        handoff.release()
        return None, grad_tokens, grad_weights, None, None


class _Expert(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, handoff: Handoff, stage: int, ticket: Tensor, first: Tensor, second: Tensor
    ) -> Tensor:
        ctx.handoff, ctx.stage = handoff, stage
        ctx.layouts = [(matrix.shape, matrix.dtype) for matrix in (first, second)]
        batch = handoff.take(stage)
        if len(batch.rows):
            with paging.resident(first, second):
                product = expert_forward(handoff, batch, first, second)
            ctx.save_for_backward(first, second, product if handoff.keeps_product else None)
        handoff.give_back(stage, batch)
        return ticket.new_empty(0)

    @staticmethod
    def backward(ctx: Any, ticket: Tensor) -> Any:
        handoff: Handoff = ctx.handoff
        _, _, earlier_stages_follow, *wanted = ctx.needs_input_grad
        batch = handoff.take(ctx.stage)
        make = ticket.new_empty if len(batch.rows) else ticket.new_zeros
        gradients = [
            make(shape, dtype=dtype) if is_wanted else None
            for (shape, dtype), is_wanted in zip(ctx.layouts, wanted, strict=True)
        ]
        if len(batch.rows):
            first, second, product = ctx.saved_tensors
            with paging.resident(first, second):
                expert_backward(handoff, batch, first, second, product, gradients)
        handoff.give_back(ctx.stage, batch)
        if (ranks := handoff.ranks_served(ctx.stage)) > 1:
            # The mean over the ranks' losses, as DDP gives the other parameters.
            gradients = [None if total is None else total.div_(ranks) for total in gradients]
        if not earlier_stages_follow:
            handoff.release()
        return None, None, ticket, *gradients


def expert_forward(
    handoff: Handoff, batch: Batch, first: Tensor, second: Tensor, out: Tensor | None = None
) -> Tensor:
    """Fills the batch's rows. Returns the first product, in `out` if that is given."""
    dtype = batch.rows.dtype
    with _without_autocast(batch.rows):
        product = torch.mm(batch.inputs, first.to(dtype), out=out)
        torch.mm(handoff.activate(product), second.to(dtype), out=batch.rows)
    return product


def expert_backward(
    handoff: Handoff,
    batch: Batch,
    first: Tensor,
    second: Tensor,
    product: Tensor | None,
    gradients: Sequence[Tensor | None],
) -> None:
    """Fills the batch's gradients, and those of the two matrices that are not None."""
    gradient, weights = batch.rows, batch.weights[:, None]
    dtype, (grad_first, grad_second) = gradient.dtype, gradients
    with _without_autocast(gradient):
        first, second = first.to(dtype), second.to(dtype)
        if product is None:
            product = batch.inputs @ first
        hidden, to_grad_product = differentiated(handoff.activate, product)

        grad_hidden = gradient @ second.T
        if handoff.weights_need_gradient:
            batch.grad_weights.copy_((grad_hidden.float() * hidden).sum(1))
        if grad_second is not None:
            _multiply_into(grad_second, (hidden * weights).to(dtype).T, gradient)
        grad_product = to_grad_product(grad_hidden.mul_(weights))

        if grad_first is not None:
            _multiply_into(grad_first, batch.inputs.T, grad_product)
        if handoff.tokens_need_gradient:
            torch.mm(grad_product, first.T, out=gradient)


def _multiply_into(out: Tensor, left: Tensor, right: Tensor) -> None:
    if not out.is_contiguous():
        out, left, right = out.T, right.T, left.T
    if out.dtype == left.dtype:
        torch.mm(left, right, out=out)
    else:
        out.copy_(left @ right)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, handoff: Handoff, ticket: Tensor, weights: Tensor, slot_rows: Tensor
    ) -> Tensor:
        ctx.handoff = handoff
        ctx.save_for_backward(handoff.tokens, handoff.row_tokens, weights, slot_rows)
        handoff.finish()
        output: Tensor = _operators.unpermute(handoff.rows, slot_rows, weights)
        handoff.release()
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "the experts have no second derivative: leave create_graph off"
            )
        handoff: Handoff = ctx.handoff
        handoff.tokens, handoff.row_tokens, weights, slot_rows = ctx.saved_tensors
        handoff.rows = _operators.permute(grad_output, handoff.row_tokens)
        # One entry more, where dropped slots find a zero through their row of -1.
        entries = len(handoff.row_tokens) + 1
        handoff.row_weights = weights.new_zeros(entries).index_put_((slot_rows,), weights)
        handoff.grad_row_weights = weights.new_zeros(entries)
        handoff.begin(backward=True)
        return None, grad_output.new_empty(0), None, None


def _add_shared_slot(
    row_tokens: Tensor, slot_rows: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The shared expert is one more expert, which every token chooses with the weight 1."""
    everyone = torch.arange(len(slot_rows), device=slot_rows.device)
    return (
        torch.cat([row_tokens, everyone]),
        torch.cat([slot_rows, everyone[:, None] + len(row_tokens)], 1),
        torch.nn.functional.pad(weights, (0, 1), value=1.0),
    )


def _in_order(routing: Routing, experts: Sequence[int]) -> Routing:
    """The same routing, with the experts numbered as they stand in `experts`."""
    order = routing.indices.new_tensor(experts)
    return dataclasses.replace(
        routing,
        indices=order.argsort()[routing.indices],
        rows_per_expert=routing.rows_per_expert[order],
    )


def _spans(sizes: Sequence[int]) -> list[slice]:
    return [slice(*bounds) for bounds in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _agree(
    seating: Seating, routing: Routing, tokens: Tensor, experts_learn: bool, fingerprint: int
) -> tuple[Tensor, list[bool]]:
    """The rows by sender, stage and receiver; and whether any rank needs a gradient for its tokens,
    its routing weights and its experts. All take part in what one of them needs."""
    recording = torch.is_grad_enabled()
    needs = [tokens.requires_grad, routing.weights.requires_grad, experts_learn]
    settings = [recording, DTYPE_CODES[tokens.dtype], hash(seating.experts), fingerprint]
    facts = routing.rows_per_expert.new_tensor([*settings, *(recording and n for n in needs)])
    table = torch.stack(gather(torch.cat([facts, routing.rows_per_expert]), seating.group)).cpu()
    all_settings, all_needs, rows = table.tensor_split([len(settings), len(facts)], dim=1)
    for name, values in zip(_SETTINGS, all_settings.T, strict=True):
        if (values != values[0]).any():
            raise Error(f"the ranks of an MoELayer differ in the {name}")
    return rows.unflatten(1, (-1, len(table))), all_needs.any(0).tolist()


class StagedCall:
    """The forward of one call: dispatches when made, then `run_expert` for each, then `combine`.

    `routing` has float32 weights. A shared expert runs after all of the routed ones.
    With a `seating`, the routed experts are those of this rank, and all ranks must give the same
    `fingerprint` of their shared weights.
    """

    def __init__(
        self,
        tokens: Tensor,
        routing: Routing,
        activate: Activation,
        *,
        has_shared_expert: bool,
        keeps_product: bool,
        seating: Seating | None,
        experts_learn: bool,
        fingerprint: int,
    ) -> None:
        weights, shared_size = routing.weights, [len(tokens)] * has_shared_expert
        if seating is None:
            spans = _spans(routing.rows_per_expert.tolist() + shared_size)
            needs = [tokens.requires_grad, weights.requires_grad]
            self._handoff = Handoff(activate, keeps_product, needs[0], needs[1], spans)
        else:
            by_stage = zip(*seating.experts, strict=True)
            routing = _in_order(routing, [expert for stage in by_stage for expert in stage])
            rows, needs = _agree(seating, routing, tokens, experts_learn, fingerprint)
            rank = seating.group.rank()
            self._handoff = AllToAllHandoff(
                activate,
                keeps_product,
                needs[0],
                needs[1],
                _spans(rows[rank].sum(1).tolist() + shared_size),
                group=seating.group,
                sent=rows[rank].tolist(),
                received=rows[:, :, rank].T.tolist(),
            )
            if any(needs) and not weights.requires_grad:
                weights = weights.detach().requires_grad_()  # so that backward runs every stage
        row_tokens, slot_rows = lay_out(routing)
        if has_shared_expert:
            row_tokens, slot_rows, weights = _add_shared_slot(row_tokens, slot_rows, weights)
        self._stages = itertools.count()
        self._weights, self._slot_rows = weights.detach(), slot_rows
        self._ticket = _Dispatch.apply(self._handoff, tokens, weights, row_tokens, slot_rows)

    def run_expert(self, first: Tensor, second: Tensor) -> None:
        self._ticket = _Expert.apply(self._handoff, next(self._stages), self._ticket, first, second)

    def run_all(self, stage: Callable[[Handoff, Tensor], Tensor]) -> None:
        """In place of every `run_expert`. The stage takes the ticket, and returns the next."""
        self._ticket = stage(self._handoff, self._ticket)

    def combine(self) -> Tensor:
        output: Tensor = _Combine.apply(self._handoff, self._ticket, self._weights, self._slot_rows)
        return output
