"""The operators on any other device: the same rules, in PyTorch's operators.

No result depends on how a device breaks ties or orders atomic additions. The gradients are
themselves differentiable, so they also serve for second derivatives on a CPU.
"""

import torch
from torch import Tensor

from .. import _native
from ._checks import check_range
from ._rules import KEEP_HEAVIEST, PRE_SOFTMAX, SIGMOID, SIGMOID_EPSILON, SOFTMAX, Rules

_INT32_MAX = 2**31 - 1


def _arange(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def _histogram(values: Tensor, size: int) -> Tensor:
    return values.new_zeros(size).scatter_add_(0, values, torch.ones_like(values))


def _rank_keys(scores: Tensor) -> Tensor:
    """Integers that order as the scores do. The two zeros tie, and NaN is the greatest."""
    bits = scores.view(torch.int32).long()
    return torch.where(
        scores.isnan(), _INT32_MAX, torch.where(bits < 0, -(bits & _INT32_MAX), bits)
    )


def _best(keys: Tensor, count: int) -> Tensor:
    """The places of the greatest keys. Mixing the place into each key leaves no ties."""
    return (keys * 2**31 - _arange(keys.shape[-1], keys)).topk(count).indices


def _choose(scores: Tensor, rules: Rules) -> Tensor:
    keys = _rank_keys(scores)
    if rules.num_groups:
        groups = keys.unflatten(1, (rules.num_groups, -1))
        leaders = _best(groups, rules.topk // rules.group_topk)
        first, *others = scores.unflatten(1, groups.shape[1:]).gather(2, leaders).unbind(2)
        group_keys = _rank_keys(sum(others, first))
        is_weak = torch.ones_like(group_keys, dtype=torch.bool)
        is_weak.scatter_(1, _best(group_keys, rules.group_topk), False)
        keys = groups.masked_fill(is_weak[..., None], -(2**31)).flatten(1)
    return _best(keys, rules.topk)


def _scores(logits: Tensor, score: int) -> Tensor:
    if score == SIGMOID:
        # torch.sigmoid can round equal logits differently by their place, which would break ties.
        return logits.float().neg().exp().add(1).reciprocal()
    return logits.float().softmax(1) if score == PRE_SOFTMAX else logits.float()


def _normalise(chosen: Tensor, score: int) -> Tensor:
    if score == SIGMOID and chosen.shape[1] > 1:
        return chosen / (chosen.sum(1, keepdim=True) + SIGMOID_EPSILON)
    return chosen.softmax(1) if score == SOFTMAX else chosen


def _places(order: Tensor, owners: Tensor, counts: Tensor) -> Tensor:
    """For each item, how many of the same owner come before it in `order`, which is by owner."""
    positions = torch.empty_like(order).scatter_(0, order, _arange(len(order), order))
    return positions - (counts.cumsum(0) - counts)[owners]


def route(logits: Tensor, bias: Tensor | None, rules: Rules) -> tuple[Tensor, ...]:
    tokens, experts = logits.shape
    _native.moe_check_router(rules.as_struct(experts, int(bias is not None)))
    scores = _scores(logits.contiguous(), rules.score)
    choices = indices = _choose(scores if bias is None else scores + bias, rules)
    weights = _normalise(scores.gather(1, choices), rules.score) * rules.scaling_factor
    if rules.fix_router:
        indices = _arange(choices.numel(), choices).view_as(choices) % experts
    else:
        choices = choices.new_empty(0, rules.topk)

    slots = indices.flatten()
    counts = _histogram(slots, experts)
    capacity = rules.capacity(tokens, experts)
    kept = torch.ones_like(indices, dtype=torch.bool)
    if capacity < tokens:
        priorities = _rank_keys(weights.flatten()) if rules.drop_policy == KEEP_HEAVIEST else 0
        order = (slots * 2**32 - priorities).argsort(stable=True)
        kept = _places(order, slots, counts).view_as(indices) < capacity
    rows_per_expert = counts.clamp(capacity if rules.pad_to_capacity else 0, capacity)
    return indices, weights.where(kept, 0), kept, counts, rows_per_expert, choices


def route_backward(
    grad_weights: Tensor, logits: Tensor, choices: Tensor, kept: Tensor, score: int, scale: float
) -> Tensor:
    scores = logits.float().sigmoid() if score == SIGMOID else _scores(logits, score)
    chosen = scores.gather(1, choices)
    weights = _normalise(chosen, score)
    gradients = grad_weights.where(kept, 0) * scale
    mean = (weights * gradients).sum(1, keepdim=True)
    if score != SIGMOID:
        gradients = weights * (gradients - mean)
    else:
        if choices.shape[1] > 1:
            gradients = (gradients - mean) / (chosen.sum(1, keepdim=True) + SIGMOID_EPSILON)
        gradients = gradients * (1 - chosen) * chosen
    unchosen = scores * -mean if score == PRE_SOFTMAX else torch.zeros_like(scores)
    return unchosen.scatter(1, choices, gradients).to(logits.dtype).contiguous()


def add_fillers(is_kept: Tensor, rows_per_expert: Tensor) -> Tensor:
    """Adds to a T x E map the earliest tokens that each expert lacks, up to its number of rows."""
    return is_kept | ((~is_kept).cumsum(0) <= rows_per_expert - is_kept.sum(0))


def sort(
    indices: Tensor, kept: Tensor, rows_per_expert: Tensor, num_rows: int | None
) -> tuple[Tensor, Tensor]:
    tokens, experts = len(indices), len(rows_per_expert)
    check_range("indices", indices, experts)
    owners = indices.where(kept, experts)
    slots = _histogram(owners.flatten(), experts + 1)[:-1]
    is_padded = rows_per_expert > slots
    is_wrong = (rows_per_expert < slots) | is_padded & (rows_per_expert > tokens)
    total, padded, wrong = torch.stack([rows_per_expert, is_padded, is_wrong]).sum(1).tolist()
    if wrong:
        raise ValueError("rows_per_expert does not fit the slots that the experts keep")
    if num_rows is not None and num_rows != total:
        raise ValueError(f"the routing has {total} rows, not {num_rows}")

    keys = (owners * tokens + _arange(tokens, indices)[:, None]).flatten()
    if padded:
        is_kept = kept.new_zeros(tokens, experts + 1).scatter_(1, owners, True)[:, :-1]
        is_filler = add_fillers(is_kept, rows_per_expert - slots + is_kept.sum(0)) & ~is_kept
        keys = torch.cat([keys, is_filler.T.flatten().nonzero()[:, 0]])
    keys, order = keys.sort(stable=True)
    rows = torch.empty_like(order).scatter_(0, order, _arange(len(order), order))
    return keys[:total] % max(tokens, 1), rows[: kept.numel()].view_as(kept).where(kept, -1)


def list_rows_by_token(row_tokens: Tensor, num_tokens: int) -> Tensor:
    """A table with the rows of each token, in order, filled up with -1."""
    counts = _histogram(row_tokens, num_tokens)
    table = row_tokens.new_full((num_tokens, int(counts.max()) if num_tokens else 0), -1)
    columns = _places(row_tokens.argsort(stable=True), row_tokens, counts)
    return table.index_put_((row_tokens, columns), _arange(len(row_tokens), row_tokens))


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None or out is result else out.copy_(result)


def permute(tokens: Tensor, row_tokens: Tensor, out: Tensor | None = None) -> Tensor:
    return deliver(tokens.index_select(0, row_tokens), out)


def permute_backward(grad_rows: Tensor, row_tokens: Tensor, num_tokens: int) -> Tensor:
    return unpermute(grad_rows, list_rows_by_token(row_tokens, num_tokens), None)


def _rows_or_zeros(rows: Tensor, wanted: Tensor) -> Tensor:
    if not len(rows):
        return rows.new_zeros(len(wanted), rows.shape[1], dtype=torch.float32)
    return rows[wanted].float().where(wanted[:, None] >= 0, 0)


def unpermute(
    rows: Tensor, slot_rows: Tensor, weights: Tensor | None, out: Tensor | None = None
) -> Tensor:
    total = rows.new_zeros(len(slot_rows), rows.shape[1], dtype=torch.float32)
    for j, wanted in enumerate(slot_rows.unbind(1)):
        term = _rows_or_zeros(rows, wanted)
        total += term if weights is None else term * weights[:, j].where(wanted >= 0, 0)[:, None]
    return deliver(total.to(rows.dtype), out)


def unpermute_backward(
    grad_tokens: Tensor,
    rows: Tensor | None,
    slot_rows: Tensor,
    weights: Tensor | None,
    num_rows: int,
) -> tuple[Tensor, Tensor]:
    tokens, topk = slot_rows.shape
    gradient = grad_tokens.float()
    # Slots without a row write to a spare one.
    grad_rows = grad_tokens.new_zeros(num_rows + 1, grad_tokens.shape[1])
    grad_weights = gradient.new_zeros(0 if rows is None else tokens, topk)
    for j, wanted in enumerate(slot_rows.unbind(1)):
        if num_rows:
            term = gradient if weights is None else gradient * weights[:, j, None]
            grad_rows[wanted] = term.to(grad_rows.dtype)
        if rows is not None:
            products = (gradient * _rows_or_zeros(rows, wanted)).sum(1)
            grad_weights[:, j] = products.where(wanted >= 0, 0)
    return grad_rows[:num_rows], grad_weights
