"""Drop-ins for `megatron.core.transformer.moe.moe_utils` of Megatron-Core 0.21.

The `fused` arguments make no difference: these functions are always fused. Options that
would change a result and are not implemented raise NotImplementedError.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _dropins, _operators, _portable
from ._checks import check_device, check_matrix, check_shape
from ._dropins import clear_aux_losses_tracker, topk_softmax_with_capacity, tracker
from ._megatron_metrics import save_to_aux_losses_tracker, track_moe_metrics
from ._routing import route
from ._rules import Rules

__all__ = [
    "apply_router_token_dropping",
    "clear_aux_losses_tracker",
    "permute",
    "save_to_aux_losses_tracker",
    "topk_routing_with_score_function",
    "topk_softmax_with_capacity",
    "track_moe_metrics",
    "tracker",
    "unpermute",
]


def _refuse_options(**are_used: bool) -> None:
    for name, is_used in are_used.items():
        if is_used:
            raise NotImplementedError(f"ebbtide.moe.megatron does not implement {name}")


def topk_routing_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float | None = None,
    score_function: str = "softmax",
    expert_bias: Tensor | None = None,
    fused: bool = False,
    router_replay: object = None,
    dense_output: bool = False,
    precomputed_indices: Tensor | None = None,
    qb_histogram: Tensor | None = None,
    qb_bin_bounds: Tensor | None = None,
    topk_indices: Tensor | None = None,
    allow_batch_invariant_sigmoid_topk: bool = True,
) -> tuple[Tensor, Tensor]:
    """`route`, returning the tokens x experts probabilities and boolean map, or with
    `dense_output` the tokens x k weights and indices."""
    _refuse_options(
        sqrtsoftplus=score_function == "sqrtsoftplus",
        router_replay=router_replay is not None,
        precomputed_indices=precomputed_indices is not None,
        qb_histogram=qb_histogram is not None or qb_bin_bounds is not None,
        topk_indices=topk_indices is not None,
    )
    routing = route(
        logits,
        topk,
        score_function=score_function,
        use_pre_softmax=use_pre_softmax,
        expert_bias=expert_bias,
        num_groups=num_groups if group_topk else None,
        group_topk=group_topk or None,
        scaling_factor=scaling_factor or None,
    )
    return (routing.weights, routing.indices) if dense_output else (routing.probs, routing.map)


def apply_router_token_dropping(
    routing_probs: Tensor,
    routing_map: Tensor,
    router_topk: int,
    capacity_factor: float,
    drop_policy: str = "probs",
    pad_to_capacity: bool = False,
) -> tuple[Tensor, Tensor]:
    """The probabilities and the map under a capacity. Every tie goes to the earliest token."""
    check_matrix("routing_probs", routing_probs)
    _check_map(routing_map, len(routing_probs), routing_probs, routing_probs)
    if drop_policy not in ("probs", "position"):
        raise ValueError(f"drop_policy must be 'probs' or 'position', not {drop_policy!r}")
    if not capacity_factor > 0:
        raise ValueError(f"capacity_factor must be positive, not {capacity_factor}")
    capacity = Rules(router_topk, capacity_factor=capacity_factor).capacity(*routing_map.shape)
    merit = routing_probs.detach() if drop_policy == "probs" else torch.ones_like(routing_probs)
    best = merit.where(routing_map, -torch.inf).argsort(dim=0, descending=True, stable=True)
    has_row = torch.zeros_like(routing_map).scatter_(0, best[:capacity], True)
    is_kept = has_row & routing_map
    return routing_probs.where(is_kept, 0), has_row if pad_to_capacity else is_kept


def _check_map(routing_map: Tensor, num_tokens: int, probs: Tensor | None, data: Tensor) -> None:
    if routing_map.dtype != torch.bool or routing_map.ndim != 2:
        raise ValueError(
            f"routing_map must be a boolean tokens x experts matrix, not {routing_map.dtype} "
            f"{tuple(routing_map.shape)}; for indices, use ebbtide.moe.mindspeed"
        )
    check_shape("routing_map", routing_map, (num_tokens, routing_map.shape[1]))
    check_device("routing_map", routing_map, data.device)
    if probs is not None:
        check_shape("probs", probs, routing_map.shape)


def _rows_of_padded_map(routing_map: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """Each expert's first `capacity` tokens, with unmarked ones after the marked."""
    tokens, experts = routing_map.shape
    capacity = num_rows // experts
    if num_rows % experts or not 0 <= capacity <= tokens:
        raise ValueError(f"{num_rows} rows cannot be {experts} experts' equal shares of {tokens}")
    row_tokens = (~routing_map.T).to(torch.uint8).argsort(dim=1, stable=True)[:, :capacity]
    row_experts = torch.arange(experts, device=routing_map.device).repeat_interleave(capacity)
    return row_experts, row_tokens.flatten()


def _rows_of_map(routing_map: Tensor, num_rows: int | None) -> tuple[Tensor, Tensor]:
    """The marked places by expert, cut off at `num_rows`, or filled up with unmarked ones."""
    marks = routing_map.T.flatten()
    if num_rows is not None and not 0 <= num_rows <= len(marks):
        raise ValueError(f"num_out_tokens is {num_rows}, out of the range 0..{len(marks)}")
    places = marks.nonzero()[:num_rows, 0]
    if num_rows is not None and len(places) < num_rows:
        places = torch.cat([places, (~marks).nonzero()[: num_rows - len(places), 0]])
    tokens = max(len(routing_map), 1)
    return places // tokens, places % tokens


def permute(
    tokens: Tensor,
    routing_map: Tensor,
    probs: Tensor | None = None,
    num_out_tokens: int | None = None,
    fused: bool = False,
    drop_and_pad: bool = False,
    tokens_per_expert: Tensor | None = None,
    align_size: int = 0,
    return_batch_invariant_inverse_map: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor, None, Tensor | None]:
    """Group tokens by expert. Returns the rows, their probabilities, their tokens, None for the
    offsets of an alignment, and `tokens_per_expert` as it was given."""
    _refuse_options(
        # Only then would the original align.
        align_size=align_size > 0 and fused and probs is not None and tokens_per_expert is not None,
        return_batch_invariant_inverse_map=return_batch_invariant_inverse_map,
    )
    check_matrix("tokens", tokens)
    _check_map(routing_map, tokens.shape[0], probs, tokens)
    num_rows = None if num_out_tokens is None else int(num_out_tokens)
    if drop_and_pad and num_rows is not None:
        row_experts, row_tokens = _rows_of_padded_map(routing_map, num_rows)
    else:
        row_experts, row_tokens = _rows_of_map(routing_map, num_rows)
    row_probs = None if probs is None else probs[row_tokens, row_experts]
    return _operators.permute(tokens, row_tokens), row_probs, row_tokens, None, tokens_per_expert


def unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    probs: Tensor | None = None,
    routing_map: Tensor | None = None,
    fused: bool = False,
    drop_and_pad: bool = False,
    pad_offsets: Tensor | None = None,
    batch_invariant_inverse_map: Tensor | None = None,
    ep_invariant_combine: bool = False,
) -> Tensor:
    """Sum each token's rows, weighted by the tokens x experts `probs` if they are given."""
    _refuse_options(
        pad_offsets=pad_offsets is not None,
        batch_invariant_inverse_map=batch_invariant_inverse_map is not None,
        ep_invariant_combine=ep_invariant_combine,
    )
    check_matrix("permuted_tokens", permuted_tokens)
    num_tokens = _dropins.count_restored_tokens(restore_shape, permuted_tokens)
    row_tokens = _dropins.checked_indices(sorted_indices, permuted_tokens, num_tokens)
    if routing_map is not None:
        _check_map(routing_map, num_tokens, probs, permuted_tokens)
    slot_rows = _portable.list_rows_by_token(row_tokens, num_tokens)
    weights = None
    if probs is not None:
        if routing_map is None:
            raise ValueError("probs needs the routing_map, to tell which expert made each row")
        row_probs = probs[row_tokens, _row_experts(routing_map, len(row_tokens), drop_and_pad)]
        weights = row_probs.float()[slot_rows]
    tokens: Tensor = _operators.unpermute(permuted_tokens, slot_rows, weights)
    return tokens


def _row_experts(routing_map: Tensor, num_rows: int, is_padded: bool) -> Tensor:
    counts = routing_map.sum(0)
    if is_padded:
        counts.fill_(num_rows // len(counts))
    row_experts = torch.repeat_interleave(counts)
    if len(row_experts) != num_rows:
        raise ValueError(f"routing_map accounts for {len(row_experts)} rows, not {num_rows}")
    return row_experts
