"""Experts whose matrices are the slices of two tensors, as in transformers' models.

They are one stage of a `StagedCall`, because autograd takes each stack's gradient in one piece.
"""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base import torch_private
from .._pager import paging
from ._activation import repeatable
from ._checks import check_matrix, check_range, check_shape
from ._handoff import Activation, Handoff
from ._routing import Routing
from ._rules import Rules
from ._staged_mlp import StagedCall, expert_backward, expert_forward


class Stacks(NamedTuple):
    """E x H x F1 and E x F2 x H, or the transposes of those matrices if `inputs_last`."""

    first: Tensor
    second: Tensor
    inputs_last: bool

    @property
    def product_width(self) -> int:
        return self.first.shape[1 if self.inputs_last else 2]

    def matrix(self, stack: Tensor, expert: int) -> Tensor:
        """Of one of the two, or of its gradient."""
        return stack[expert].T if self.inputs_last else stack[expert]

    def matrices(self, expert: int) -> tuple[Tensor, Tensor]:
        return self.matrix(self.first, expert), self.matrix(self.second, expert)


def run_stacked_experts(
    tokens: Tensor, indices: Tensor, weights: Tensor, stacks: Stacks, activate: Activation
) -> Tensor:
    """Each of T tokens' sum over the experts in its row of the T x k `indices`, by `weights`."""
    check_matrix("the experts' input", tokens)
    check_shape("the routing weights", weights, (len(tokens), indices.shape[1]))
    indices = indices.long()
    check_range("the chosen experts", indices, len(stacks.first))
    counts = indices.flatten().bincount(minlength=len(stacks.first))
    routing = Routing(
        indices=indices,
        weights=weights.float(),
        kept=torch.ones_like(indices, dtype=torch.bool),
        counts=counts,
        rows_per_expert=counts,
        _rules=Rules(indices.shape[1]),
    )
    if torch.is_grad_enabled():
        activate = repeatable(activate, stacks.product_width, tokens)
    call = StagedCall(
        tokens,
        routing,
        activate,
        has_shared_expert=False,
        keeps_product=torch.is_grad_enabled(),
        seating=None,
        experts_learn=stacks.first.requires_grad or stacks.second.requires_grad,
        fingerprint=0,
    )
    call.run_all(functools.partial(_AllExperts.apply, *stacks))
    return call.combine()


def _can_move_by_expert(stack: Tensor) -> bool:
    """A device moves only whole tensors, and a stack that has been computed is an activation."""
    return stack.is_cpu and isinstance(stack, nn.Parameter)


def _is_paged_by_expert(stacks: Stacks) -> bool:
    """Holding each expert takes time, which is in vain while the budget has room for them all."""
    if paging.pager is None or not any(map(_can_move_by_expert, stacks[:2])):
        return False
    report = paging.pager.memory.report()
    with_gradients_bytes = 2 * (stacks.first.nbytes + stacks.second.nbytes)
    has_paged = report.written_bytes > 0 or report.read_bytes > 0
    return has_paged or report.peak_bytes + with_gradients_bytes > report.budget_bytes


def _holding(
    when: bool, tensors: Sequence[Tensor | None], *, write: bool = False
) -> AbstractContextManager[None]:
    if not when:
        return nullcontext()
    return paging.resident(*(tensor for tensor in tensors if tensor is not None), write=write)


class _AllExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, first: Tensor, second: Tensor, inputs_last: bool, handoff: Handoff, ticket: Tensor
    ) -> Tensor:
        stacks = Stacks(first, second, inputs_last)
        by_expert, products = _is_paged_by_expert(stacks), None
        if handoff.keeps_product:
            products = ticket.new_empty(len(handoff.rows), stacks.product_width)
        with _holding(not by_expert, (first, second)):
            for expert, span in enumerate(handoff.spans):
                if span.start < span.stop:
                    out = None if products is None else products[span]
                    with _holding(by_expert, matrices := stacks.matrices(expert)):
                        expert_forward(handoff, handoff.take(expert), *matrices, out)
        ctx.handoff, ctx.inputs_last = handoff, inputs_last
        # Backward would fetch a saved stack whole.
        ctx.unsaved = [
            (stack, torch_private.version(stack)) if _can_move_by_expert(stack) else None
            for stack in (first, second)
            if handoff.keeps_product
        ]
        saved = (None if _can_move_by_expert(stack) else stack for stack in (first, second))
        ctx.save_for_backward(*saved, products)
        return ticket.new_empty(0)

    @staticmethod
    def backward(ctx: Any, ticket: Tensor) -> Any:
        handoff: Handoff = ctx.handoff
        *saved, products = ctx.saved_tensors
        first, second = (
            _unchanged(*unsaved) if unsaved else stack
            for unsaved, stack in zip(ctx.unsaved, saved, strict=True)
        )
        stacks = Stacks(first, second, ctx.inputs_last)
        by_expert = _is_paged_by_expert(stacks)
        gradients = [
            _unfilled_gradient(stack, ticket, by_expert) if is_wanted else None
            for stack, is_wanted in zip((first, second), ctx.needs_input_grad, strict=False)
        ]
        with _holding(not by_expert, (first, second)):
            for expert, span in enumerate(handoff.spans):
                parts = [None if g is None else stacks.matrix(g, expert) for g in gradients]
                with _holding(by_expert, parts, write=True):
                    if span.start == span.stop:
                        _zero(parts)
                        continue
                    with _holding(by_expert, matrices := stacks.matrices(expert)):
                        batch = handoff.take(expert)
                        expert_backward(handoff, batch, *matrices, products[span], parts)
        if not ctx.needs_input_grad[-1]:
            handoff.release()
        return *gradients, None, None, ticket


def _zero(gradients: Sequence[Tensor | None]) -> None:
    for gradient in gradients:
        if gradient is not None:
            gradient.zero_()


def _unchanged(stack: Tensor, version: int) -> Tensor:
    if torch_private.version(stack) != version:
        raise RuntimeError(
            "the experts' weights have been modified by an inplace operation since their forward"
        )
    return stack


def _unfilled_gradient(stack: Tensor, ticket: Tensor, by_expert: bool) -> Tensor:
    """With `by_expert`, one whose experts can leave as they are filled."""
    if not (by_expert and paging.pager and _can_move_by_expert(stack)):
        return ticket.new_empty(stack.shape, dtype=stack.dtype)
    gradient = paging.blank(stack.shape, stack.dtype, as_state=False)
    if paging.pager.memory.is_movable(gradient):
        paging.pager.backward.declare(gradient, id(stack))
        vars(gradient)["_ebbtide_may_leave"] = True  # so it is held while it is added to another
    return gradient
