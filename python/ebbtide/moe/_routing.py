"""route, permute and unpermute."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from . import _operators, _portable
from ._checks import check_device, check_matrix, check_shape
from ._rules import KEEP_EARLIEST, KEEP_HEAVIEST, PRE_SOFTMAX, SIGMOID, SOFTMAX, Rules


@dataclass(frozen=True, eq=False, kw_only=True)
class Routing:
    """Where T tokens go, each to k of E experts. Made by `route`."""

    indices: Tensor
    """T x k experts, best choice first. A dropped slot keeps its index."""
    weights: Tensor
    """T x k; 0 for a dropped slot."""
    kept: Tensor
    """T x k booleans; False for a dropped slot."""
    counts: Tensor
    """E tokens per expert, before any drop."""
    rows_per_expert: Tensor
    """E rows in the result of `permute`, after drops and padding."""
    _rules: Rules = field(repr=False)

    @property
    def probs(self) -> Tensor:
        """The weights as a T x E matrix, built on each access."""
        return self._scatter(self.weights)

    @property
    def map(self) -> Tensor:
        """T x E booleans: the kept slots and the fillers. Built on each access."""
        is_kept = self._scatter(self.kept)
        if self._rules.pad_to_capacity:
            return _portable.add_fillers(is_kept, self.rows_per_expert)
        return is_kept

    def _scatter(self, values: Tensor) -> Tensor:
        dense = values.new_zeros(self.indices.shape[0], self.counts.shape[0])
        return dense.scatter_(1, self.indices, values)


def route(
    logits: Tensor,
    topk: int,
    *,
    score_function: str = "softmax",
    use_pre_softmax: bool = False,
    expert_bias: Tensor | None = None,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float | None = None,
    capacity_factor: float | None = None,
    drop_policy: str = "probs",
    pad_to_capacity: bool = False,
    fix_router: bool = False,
) -> Routing:
    """Choose `topk` experts for each row of T x E logits. Every tie goes to the lowest index.

    Args:
        score_function: "softmax" weighs by a softmax over the chosen logits. "sigmoid" weighs by
            the sigmoid, divided by its sum over the chosen experts if `topk` > 1.
        use_pre_softmax: Take the softmax over all experts instead.
        expert_bias: E values added to the sigmoid for choosing, never for weighing.
        num_groups, group_topk: Only the best `group_topk` of `num_groups` equal runs of experts
            take part. A group scores the sum of its `topk // group_topk` best experts.
        scaling_factor: Multiplies the weights.
        capacity_factor: Each expert keeps at most ceil(T * topk / E * capacity_factor) tokens.
        drop_policy: "probs" keeps the heaviest, "position" the earliest.
        pad_to_capacity: Fill each expert up with the earliest tokens not routed to it.
        fix_router: For benchmarks: slot j of token t goes to expert (t * topk + j) mod E.
    """
    # What Rules cannot express is refused here. The C library refuses the rest.
    if not isinstance(topk, int):
        raise TypeError(f"topk must be an integer, not {topk!r}")
    if score_function not in ("softmax", "sigmoid"):
        raise ValueError(f"score_function must be 'softmax' or 'sigmoid', not {score_function!r}")
    if drop_policy not in ("probs", "position"):
        raise ValueError(f"drop_policy must be 'probs' or 'position', not {drop_policy!r}")
    if capacity_factor is not None and not capacity_factor > 0:
        raise ValueError(f"capacity_factor must be positive, not {capacity_factor}")
    if (num_groups is None) != (group_topk is None):
        raise ValueError("num_groups and group_topk must be given together")
    if num_groups == 0:
        raise ValueError("num_groups must be positive, not 0")
    rules = Rules(
        topk,
        SIGMOID if score_function == "sigmoid" else PRE_SOFTMAX if use_pre_softmax else SOFTMAX,
        KEEP_HEAVIEST if drop_policy == "probs" else KEEP_EARLIEST,
        num_groups or 0,
        group_topk or 0,
        1.0 if scaling_factor is None else float(scaling_factor),
        float(capacity_factor or 0),
        bool(pad_to_capacity),
        bool(fix_router),
    )
    check_matrix("logits", logits)
    return route_by(rules, logits, expert_bias, logits.dtype)


def route_by(rules: Rules, logits: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Routing:
    if bias is not None:
        check_shape("expert_bias", bias, logits.shape[1:])
        check_device("expert_bias", bias, logits.device)
        bias = bias.detach().float()
    indices, weights, kept, counts, rows_per_expert, _ = _operators.route(logits, bias, *rules)
    return Routing(
        indices=indices,
        weights=weights.to(dtype),
        kept=kept,
        counts=counts,
        rows_per_expert=rows_per_expert,
        _rules=rules,
    )


def lay_out(routing: Routing, num_rows: int | None = None) -> tuple[Tensor, Tensor]:
    """The token in each row, and the row of each slot. Refuses a wrong `num_rows`."""
    rules = routing._rules
    tokens, experts = routing.indices.shape[0], routing.rows_per_expert.shape[0]
    # Where the options fix the number of rows, a compiler can know it too.
    if num_rows is None and rules.pad_to_capacity:
        num_rows = experts * rules.capacity(tokens, experts)
    elif num_rows is None and not rules.capacity_factor:
        num_rows = tokens * rules.topk
    check_shape("routing.kept", routing.kept, routing.indices.shape)
    row_tokens, slot_rows = _operators.sort(
        routing.indices, routing.kept, routing.rows_per_expert, num_rows
    )
    return row_tokens, slot_rows


def _check_out(out: Tensor, source: Tensor, *others: Tensor) -> None:
    check_matrix("out", out)
    check_device("out", out, source.device)
    if out.dtype != source.dtype:
        raise TypeError(f"out must be {source.dtype}, not {out.dtype}")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (out, source, *others)):
        raise ValueError("out= cannot record a gradient; leave it out, or use torch.no_grad()")


def permute(tokens: Tensor, routing: Routing, *, out: Tensor | None = None) -> Tensor:
    """Gather T x H tokens into rows that are grouped by expert, each group in token order."""
    check_matrix("tokens", tokens)
    check_shape("tokens", tokens, (routing.indices.shape[0], tokens.shape[1]))
    check_device("tokens", tokens, routing.indices.device)
    row_tokens, _ = lay_out(routing)
    if out is None:
        rows: Tensor = _operators.permute(tokens, row_tokens)
        return rows
    _check_out(out, tokens)
    check_shape("out", out, (row_tokens.shape[0], tokens.shape[1]))
    _operators.permute_into(tokens, row_tokens, out)
    return out


def unpermute(rows: Tensor, routing: Routing, *, out: Tensor | None = None) -> Tensor:
    """Sum each token's rows by their weights, in slot order. Drops and fillers add nothing."""
    check_matrix("rows", rows)
    check_device("rows", rows, routing.indices.device)
    check_shape("routing.weights", routing.weights, routing.indices.shape)
    _, slot_rows = lay_out(routing, rows.shape[0])
    if out is None:
        tokens: Tensor = _operators.unpermute(rows, slot_rows, routing.weights.float())
        return tokens
    _check_out(out, rows, routing.weights)
    check_shape("out", out, (slot_rows.shape[0], rows.shape[1]))
    _operators.unpermute_into(rows, slot_rows, routing.weights.float(), out)
    return out
