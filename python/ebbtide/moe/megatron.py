"""Drop-ins for `megatron.core.transformer.moe.moe_utils` of Megatron-Core 0.12.1 to 0.12.3.

The `fused` arguments make no difference: these functions are always fused.
"""

from collections.abc import MutableMapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from . import _dropins, _operators, _portable
from ._checks import check_device, check_matrix, check_shape
from ._dropins import (
    clear_aux_losses_tracker,
    save_to_aux_losses_tracker,
    topk_softmax_with_capacity,
    tracker,
)

__all__ = [
    "clear_aux_losses_tracker",
    "permute",
    "save_to_aux_losses_tracker",
    "topk_softmax_with_capacity",
    "track_moe_metrics",
    "tracker",
    "unpermute",
]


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


def permute(
    tokens: Tensor,
    routing_map: Tensor,
    probs: Tensor | None = None,
    num_out_tokens: int | None = None,
    fused: bool = False,
    drop_and_pad: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Group tokens by expert. Returns the rows, their probabilities and their tokens."""
    check_matrix("tokens", tokens)
    _check_map(routing_map, tokens.shape[0], probs, tokens)
    if drop_and_pad and num_out_tokens is not None:
        row_experts, row_tokens = _rows_of_padded_map(routing_map, int(num_out_tokens))
    else:
        row_experts, row_tokens = routing_map.T.contiguous().nonzero().T.contiguous()
    row_probs = None if probs is None else probs[row_tokens, row_experts]
    return _operators.permute(tokens, row_tokens), row_probs, row_tokens


def unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    probs: Tensor | None = None,
    routing_map: Tensor | None = None,
    fused: bool = False,
    drop_and_pad: bool = False,
) -> Tensor:
    """Sum each token's rows, weighted by the tokens x experts `probs` if they are given."""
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


def track_moe_metrics(
    loss_scale: float,
    iteration: int,
    writer: Any,
    wandb_writer: Any = None,
    total_loss_dict: MutableMapping[str, Any] | None = None,
    per_layer_logging: bool = False,
    force_initialize: bool = False,
    track_names: Sequence[str] | None = None,
    num_layers: int | None = None,
    moe_layer_freq: int | Sequence[int] | None = None,
) -> None:
    """Report the losses in `tracker`, and clear them.

    `moe_layer_freq` leaves dense layers out of the mean: every nth layer has experts, or those
    marked 1 in a list. `force_initialize` reports `track_names` even if no layer has added them.
    """
    if num_layers is not None:
        tracker.num_layers = num_layers
    if force_initialize:
        for name in track_names or ():
            tracker._sums.setdefault(name, {})
    left_out = frozenset(tracker.noop_layers) | _dense_layers(moe_layer_freq, tracker.num_layers)
    with mock.patch.object(tracker, "noop_layers", left_out):
        _dropins.track_moe_metrics(
            loss_scale, iteration, writer, wandb_writer, total_loss_dict, per_layer_logging
        )


def _dense_layers(frequency: int | Sequence[int] | None, num_layers: int) -> set[int]:
    if frequency is None:
        return set()
    if isinstance(frequency, int) and frequency > 0:
        return {layer for layer in range(num_layers) if layer % frequency}
    if isinstance(frequency, list | tuple) and len(frequency) == num_layers:
        return {layer for layer, has_experts in enumerate(frequency) if not has_experts}
    raise ValueError(
        f"moe_layer_freq must be a positive integer or {num_layers} flags, not {frequency!r}"
    )
