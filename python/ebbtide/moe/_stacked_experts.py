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
        activate = repeatable(activate, stacks.first.shape[1 if stacks.inputs_last else 2], tokens)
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


def _moves_by_expert(stack: Tensor) -> bool:
    """A device moves only whole tensors, and a stack that has been computed is an activation."""
    return stack.is_cpu and isinstance(stack, nn.Parameter)


def _holding_the_rest(stacks: Stacks) -> AbstractContextManager[None]:
    whole = [stack for stack in stacks[:2] if not _moves_by_expert(stack)]
    return paging.resident(*whole) if whole else nullcontext()


def _holding(matrices: Sequence[Tensor | None], *, write: bool) -> AbstractContextManager[None]:
    on_cpu = [matrix for matrix in matrices if matrix is not None and matrix.is_cpu]
    return paging.resident(*on_cpu, write=write) if on_cpu else nullcontext()


class _AllExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, first: Tensor, second: Tensor, inputs_last: bool, handoff: Handoff, ticket: Tensor
    ) -> Tensor:
        stacks, products = Stacks(first, second, inputs_last), []
        with _holding_the_rest(stacks):
            for expert, span in enumerate(handoff.spans):
                product = None
                if span.start < span.stop:
                    with _holding(matrices := stacks.matrices(expert), write=False):
                        product = expert_forward(handoff, handoff.take(expert), *matrices)
                products.append(product)
        ctx.handoff, ctx.inputs_last = handoff, inputs_last
        # Backward would fetch a saved stack whole.
        ctx.unsaved = [
            (stack, torch_private.version(stack)) if _moves_by_expert(stack) else None
            for stack in (first, second)
            if handoff.keeps_product
        ]
        saved = (None if _moves_by_expert(stack) else stack for stack in (first, second))
        ctx.save_for_backward(*saved, *products)
        return ticket.new_empty(0)

    @staticmethod
    def backward(ctx: Any, ticket: Tensor) -> Any:
        handoff: Handoff = ctx.handoff
        saved = ctx.saved_tensors
        first, second = (
            _unchanged(*unsaved) if unsaved else stack
            for unsaved, stack in zip(ctx.unsaved, saved, strict=False)
        )
        stacks = Stacks(first, second, ctx.inputs_last)
        gradients = [
            _unfilled_gradient(stack, ticket) if is_wanted else None
            for stack, is_wanted in zip((first, second), ctx.needs_input_grad, strict=False)
        ]
        with _holding_the_rest(stacks):
            for expert, product in enumerate(saved[2:]):
                parts = [None if g is None else stacks.matrix(g, expert) for g in gradients]
                with _holding(parts, write=True):
                    _fill(parts, handoff, stacks, expert, product)
        if not ctx.needs_input_grad[-1]:
            handoff.release()
        return *gradients, None, None, ticket


def _fill(
    gradients: Sequence[Tensor | None],
    handoff: Handoff,
    stacks: Stacks,
    expert: int,
    product: Tensor | None,
) -> None:
    if product is not None:
        with _holding(matrices := stacks.matrices(expert), write=False):
            expert_backward(handoff, handoff.take(expert), *matrices, product, gradients)
        return
    for gradient in gradients:
        if gradient is not None:
            gradient.zero_()


def _unchanged(stack: Tensor, version: int) -> Tensor:
    if torch_private.version(stack) != version:
        raise RuntimeError(
            "the experts' weights have been modified by an inplace operation since their forward"
        )
    return stack


def _unfilled_gradient(stack: Tensor, ticket: Tensor) -> Tensor:
    """Under a session, one whose experts can leave as they are filled."""
    if not (paging.pager and _moves_by_expert(stack)):
        return ticket.new_empty(stack.shape, dtype=stack.dtype)
    gradient = paging.blank(stack.shape, stack.dtype, as_state=False)
    if paging.pager.memory.is_movable(gradient):
        paging.pager.backward.declare(gradient, id(stack))
        vars(gradient)["_ebbtide_may_leave"] = True  # so it is held while it is added to another
    return gradient
