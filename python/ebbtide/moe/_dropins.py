"""What the drop-ins for Megatron-Core and for MindSpeed have in common."""

import sys
from collections.abc import MutableMapping, Sequence
from typing import Any
from unittest import mock

from torch import Tensor

from ._checks import check_device, check_range, check_shape, is_integer
from ._collectives import check_group
from ._routing import route
from ._tracker import LossTracker

# Their functions take no tracker, so they share this one.
tracker = LossTracker(0)


def topk_softmax_with_capacity(
    logits: Tensor,
    topk: int,
    capacity_factor: float | None = None,
    pad_to_capacity: bool = False,
    drop_policy: str = "probs",
    use_pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float | None = None,
    deterministic_mode: bool = False,
    score_function: str = "softmax",
    expert_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`route`, returning the dense probabilities, the boolean map and the counts before drops.

    It is always deterministic. As in Megatron, groups need `group_topk`, and a scale of 0 is none.
    """
    routing = route(
        logits,
        topk,
        score_function=score_function,
        use_pre_softmax=use_pre_softmax,
        expert_bias=expert_bias,
        num_groups=num_groups if group_topk else None,
        group_topk=group_topk or None,
        scaling_factor=scaling_factor or None,
        capacity_factor=capacity_factor,
        drop_policy=drop_policy,
        pad_to_capacity=pad_to_capacity,
    )
    return routing.probs, routing.map, routing.counts


def save_to_aux_losses_tracker(
    name: str,
    loss: Tensor,
    layer_number: int | None,
    num_layers: int,
    reduce_group: Any = None,
    avg_group: Any = None,
) -> None:
    """Add a loss to `tracker`. Layers count from 1 here; None logs nothing.

    Reporting sums it over `reduce_group` and averages it over `avg_group`.
    """
    check_group("reduce_group", reduce_group)
    check_group("avg_group", avg_group)
    if layer_number is not None:
        tracker.num_layers = num_layers
        tracker.add(name, loss, layer=layer_number - 1)
        tracker._own_groups[name] = reduce_group, avg_group


def clear_aux_losses_tracker() -> None:
    tracker.clear()


def track_moe_metrics(
    loss_scale: float,
    iteration: int,
    writer: Any,
    wandb_writer: Any = None,
    total_loss_dict: MutableMapping[str, Any] | None = None,
    per_layer_logging: bool = False,
) -> None:
    """Report the losses in `tracker`, reduced over its groups, and clear them."""
    with mock.patch.object(tracker, "pipeline_group", pipeline_group()):
        tracker.report(
            iteration,
            scale=loss_scale,
            totals=total_loss_dict,
            writer=writer,
            wandb_writer=wandb_writer,
            per_layer=per_layer_logging,
        )


def pipeline_group() -> Any:
    """The originals sum over Megatron's without being told to."""
    if tracker.pipeline_group is None and (state := megatrons_parallel_state()):
        return state.get_pipeline_model_parallel_group()
    return tracker.pipeline_group


def megatrons_parallel_state() -> Any:
    """None unless it is set up."""
    state = sys.modules.get("megatron.core.parallel_state")
    return state if state is not None and state.model_parallel_is_initialized() else None


def count_restored_tokens(restore_shape: Sequence[int], rows: Tensor) -> int:
    if len(restore_shape) != 2 or restore_shape[1] != rows.shape[1]:
        raise ValueError(
            f"restore_shape must be (tokens, {rows.shape[1]}), not {tuple(restore_shape)}"
        )
    return restore_shape[0]


def checked_indices(sorted_indices: Tensor, rows: Tensor, limit: int) -> Tensor:
    if not is_integer(sorted_indices):
        raise TypeError(f"sorted_indices must be integers, not {sorted_indices.dtype}")
    check_shape("sorted_indices", sorted_indices, rows.shape[:1])
    check_device("sorted_indices", sorted_indices, rows.device)
    sorted_indices = sorted_indices.long()
    check_range("sorted_indices", sorted_indices, limit)
    return sorted_indices
