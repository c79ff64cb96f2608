"""The custom operators under torch.ops.ebbtide: their kernels, shapes and gradients.

They are private. Weights are always float32 here, and rows of -1 stand for dropped slots.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._base import torch_private
from . import _cpu, _portable
from ._rules import Rules

_library = torch.library.Library("ebbtide", "FRAGMENT")


def _backend(tensor: Tensor) -> ModuleType:
    return _cpu if tensor.is_cpu else _portable


def _define(schema: str, fake: Callable[..., Any], kernel: Callable[..., Any] | None = None) -> Any:
    """Without `kernel`, the operator moe_NAME runs the function NAME of the device's back end."""
    name = schema.partition("(")[0]

    def run_backend(first: Tensor, *others: Any) -> Any:
        return getattr(_backend(first), name)(first, *others)

    _library.define(f"moe_{schema}", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(
        f"moe_{name}",
        torch_private.disable_dynamo(kernel or run_backend),
        "CompositeExplicitAutograd",
    )
    torch.library.register_fake(f"ebbtide::moe_{name}", fake, lib=_library)
    return getattr(torch.ops.ebbtide, f"moe_{name}").default


def _differentiate(operator: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)


def _run_route(logits: Tensor, bias: Tensor | None, *options: Any) -> Any:
    rules = Rules(*options)
    results = _backend(logits).route(logits, bias, rules)
    rules.warn_if_weights_are_constant()
    return results


def _fake_sort(
    indices: Tensor, kept: Tensor, rows_per_expert: Tensor, num_rows: Any
) -> tuple[Tensor, Tensor]:
    if num_rows is None:
        num_rows = torch.library.get_ctx().new_dynamic_size()
    return indices.new_empty(num_rows), indices.new_empty(indices.shape)


def _fake_moved_rows(source: Tensor, wanted: Tensor, *others: Any) -> Tensor:
    return source.new_empty(wanted.shape[0], source.shape[1])


def _fake_unpermute_backward(
    grad_tokens: Tensor, rows: Tensor | None, slot_rows: Tensor, weights: Tensor | None, count: int
) -> tuple[Tensor, Tensor]:
    tokens, topk = slot_rows.shape
    return (
        grad_tokens.new_empty(count, grad_tokens.shape[1]),
        grad_tokens.new_empty(0 if rows is None else tokens, topk, dtype=torch.float32),
    )


def _run_permute_into(tokens: Tensor, row_tokens: Tensor, out: Tensor) -> None:
    _backend(tokens).permute(tokens, row_tokens, out)
    torch.autograd.graph.increment_version(out)


def _run_unpermute_into(rows: Tensor, slot_rows: Tensor, weights: Tensor, out: Tensor) -> None:
    _backend(rows).unpermute(rows, slot_rows, weights, out)
    torch.autograd.graph.increment_version(out)


# Returns the arrays of ebb_moe_routing. `choices` is empty without fix_router.
route = _define(
    "route(Tensor logits, Tensor? expert_bias, int topk, int score, int drop_policy, "
    "int num_groups, int group_topk, float scaling_factor, float capacity_factor, "
    "bool pad_to_capacity, bool fix_router) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda logits, bias, *options: _cpu.empty_routing(logits, Rules(*options)),
    _run_route,
)
route_backward = _define(
    "route_backward(Tensor grad_weights, Tensor logits, Tensor choices, Tensor kept, int score, "
    "float scaling_factor) -> Tensor",
    lambda grad_weights, logits, *others: logits.new_empty(logits.shape),
)
# Returns row_tokens and slot_rows. Without num_rows, the shape depends on the data.
sort = _define(
    "sort(Tensor indices, Tensor kept, Tensor rows_per_expert, SymInt? num_rows) "
    "-> (Tensor, Tensor)",
    _fake_sort,
)
permute = _define("permute(Tensor tokens, Tensor row_tokens) -> Tensor", _fake_moved_rows)
permute_into = _define(
    "permute_into(Tensor tokens, Tensor row_tokens, Tensor(a!) out) -> ()",
    lambda *arguments: None,
    _run_permute_into,
)
permute_backward = _define(
    "permute_backward(Tensor grad_rows, Tensor row_tokens, SymInt num_tokens) -> Tensor",
    lambda grad_rows, row_tokens, count: grad_rows.new_empty(count, grad_rows.shape[1]),
)
unpermute = _define(
    "unpermute(Tensor rows, Tensor slot_rows, Tensor? weights) -> Tensor", _fake_moved_rows
)
unpermute_into = _define(
    "unpermute_into(Tensor rows, Tensor slot_rows, Tensor weights, Tensor(a!) out) -> ()",
    lambda *arguments: None,
    _run_unpermute_into,
)
# Returns the gradients of the rows (none if num_rows is 0) and of the weights (none without rows).
unpermute_backward = _define(
    "unpermute_backward(Tensor grad_tokens, Tensor? rows, Tensor slot_rows, Tensor? weights, "
    "SymInt num_rows) -> (Tensor, Tensor)",
    _fake_unpermute_backward,
)


def _save_route(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    indices, _, kept, _, _, choices = output
    ctx.rules = Rules(*inputs[2:])
    ctx.save_for_backward(inputs[0], choices if ctx.rules.fix_router else indices, kept)
    ctx.set_materialize_grads(False)


def _route_gradient(ctx: Any, _: None, grad_weights: Tensor | None, *others: None) -> Any:
    grad_logits = None
    if grad_weights is not None:
        run: Any = _portable.route_backward if torch.is_grad_enabled() else route_backward
        grad_logits = run(
            grad_weights, *ctx.saved_tensors, ctx.rules.score, ctx.rules.scaling_factor
        )
    return grad_logits, None, *[None] * len(ctx.rules)


def _save_row_tokens(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.source_rows = inputs[0].shape[0]
    ctx.save_for_backward(inputs[1])


def _permute_gradient(ctx: Any, grad_rows: Tensor) -> Any:
    return permute_backward(grad_rows, *ctx.saved_tensors, ctx.source_rows), None


def _permute_second_gradient(ctx: Any, gradient: Tensor) -> Any:
    return permute(gradient, *ctx.saved_tensors), None, None


def _save_unpermute(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, slot_rows, weights = inputs
    ctx.num_rows = rows.shape[0] if rows.requires_grad else 0
    ctx.wanted = rows.requires_grad, weights is not None and weights.requires_grad
    ctx.save_for_backward(rows if ctx.wanted[1] else None, slot_rows, weights)


def _unpermute_gradient(ctx: Any, grad_tokens: Tensor) -> Any:
    run: Any = _portable.unpermute_backward if torch.is_grad_enabled() else unpermute_backward
    grad_rows, grad_weights = run(grad_tokens, *ctx.saved_tensors, ctx.num_rows)
    return grad_rows if ctx.wanted[0] else None, None, grad_weights if ctx.wanted[1] else None


_differentiate(route, _save_route, _route_gradient)
_differentiate(permute, _save_row_tokens, _permute_gradient)
_differentiate(permute_backward, _save_row_tokens, _permute_second_gradient)
_differentiate(unpermute, _save_unpermute, _unpermute_gradient)
