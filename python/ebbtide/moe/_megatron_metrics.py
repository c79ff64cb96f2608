"""Megatron-Core's way to log the routers' losses, on the tracker that the drop-ins share."""

from collections.abc import MutableMapping, Sequence
from typing import Any

from torch import Tensor

from . import _dropins
from ._dropins import tracker


def save_to_aux_losses_tracker(
    name: str,
    loss: Tensor,
    layer_number: int | None,
    num_layers: int,
    reduce_group: Any = None,
    avg_group: Any = None,
    reduce_group_has_dp: bool = False,
) -> None:
    """Add a loss to `tracker`. Layers count from 1 here; None logs nothing.

    Reporting sums it over `reduce_group` and averages it over `avg_group`. `reduce_group_has_dp`
    makes no difference: after such a sum, the mean over the replicas is that of equal values.
    """
    _dropins.save_to_aux_losses_tracker(
        name, loss, layer_number, num_layers, reduce_group, avg_group
    )


def track_moe_metrics(
    loss_scale: float,
    iteration: int,
    writer: Any = None,
    wandb_writer: Any = None,
    total_loss_dict: MutableMapping[str, Any] | None = None,
    per_layer_logging: bool = False,
    force_initialize: bool = False,
    track_names: str | Sequence[str] | None = None,
    num_layers: int | None = None,
    num_moe_layers: int | None = None,
    moe_layer_freq: int | Sequence[int] | None = None,
    mtp_num_layers: int | None = None,
    pg_collection: Any = None,
) -> str:
    """Report the means in `tracker`, or those of `track_names`, and clear it.

    Those whose names end in "loss" are added to `total_loss_dict`, and the rest are returned as
    text. A mean is over `num_moe_layers`. By default those are the `mtp_num_layers`, and of the
    `num_layers` every `moe_layer_freq`th, or those that it marks with 1. `force_initialize` reports
    `track_names` even if no layer has added them.
    """
    names = [track_names] if isinstance(track_names, str) else track_names
    if num_layers is not None:
        tracker.num_layers = max(tracker.num_layers, num_layers + (mtp_num_layers or 0))
    if num_moe_layers is None:
        num_moe_layers = _count_layers(num_layers, moe_layer_freq, mtp_num_layers or 0)
    elif num_moe_layers < 1:
        raise ValueError(f"num_moe_layers must be positive, not {num_moe_layers}")
    for name in names if force_initialize and names else ():
        tracker._sums.setdefault(name, {})
    table = tracker._reduced(*_groups(pg_collection))
    table = {name: row for name, row in table.items() if names is None or name in names}
    if num_moe_layers is None:
        num_moe_layers = tracker._counted_layers(table)
    means = tracker._write(
        table, num_moe_layers, iteration, loss_scale, writer, wandb_writer, per_layer_logging
    )
    text = ""
    for name, mean in means.items():
        if total_loss_dict is not None and name.lower().endswith("loss"):
            total_loss_dict[name] = total_loss_dict.get(name, 0) + mean
        else:
            text += f" {name}: {mean:.2f} |"
    return text


def _groups(collection: Any) -> tuple[Any, Any]:
    """The pipeline's stages, and the replicas."""
    stages = _dropins.pipeline_group() if collection is None else collection.pp
    replicas = getattr(collection, "dp_cp_gtp_remat", None)
    if replicas is None:
        replicas = tracker.data_parallel_group
    if replicas is None and (state := _dropins.megatrons_parallel_state()):
        replicas = state.get_data_parallel_group()
    return stages, replicas


def _count_layers(
    num_layers: int | None, frequency: int | Sequence[int] | None, mtp_num_layers: int
) -> int | None:
    """Those with experts. None if only the tracker knows."""
    if num_layers is None and frequency is None:
        return None
    if num_layers is None:
        num_layers = tracker.num_layers - mtp_num_layers
    if frequency is None or (isinstance(frequency, int) and frequency > 0):
        layers = set(range(0, num_layers, frequency or 1))
    elif isinstance(frequency, list | tuple) and len(frequency) == num_layers:
        layers = {layer for layer, has_experts in enumerate(frequency) if has_experts}
    else:
        raise ValueError(
            f"moe_layer_freq must be a positive integer or {num_layers} flags, not {frequency!r}"
        )
    return len(layers.difference(tracker.noop_layers)) + mtp_num_layers
