"""Collects the routers' losses, layer by layer, for the logs."""

import itertools
from collections.abc import Iterable, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ._collectives import check_group, gather_json

#: Each name's sum for each layer.
Table = dict[str, list[float]]


class LossTracker:
    """Sums named losses for each layer until `report` writes and clears them.

    Args:
        num_layers: Layers in the whole model.
        noop_layers: Indices of placeholders, which do not count toward the mean over layers.
        pipeline_group: `report` sums over these ranks, which have different layers.
        data_parallel_group: `report` averages over these ranks.
    """

    def __init__(
        self,
        num_layers: int,
        *,
        noop_layers: Iterable[int] = (),
        pipeline_group: ProcessGroup | None = None,
        data_parallel_group: ProcessGroup | None = None,
    ) -> None:
        check_group("pipeline_group", pipeline_group)
        check_group("data_parallel_group", data_parallel_group)
        self.num_layers = num_layers
        self.noop_layers = frozenset(noop_layers)
        self.pipeline_group, self.data_parallel_group = pipeline_group, data_parallel_group
        self._sums: dict[str, dict[int, Tensor]] = {}
        # Megatron's way: for each name, a group to sum over and one to average over.
        self._own_groups: dict[str, tuple[ProcessGroup | None, ProcessGroup | None]] = {}
        for layer in self.noop_layers:
            self._check_layer(layer)

    def add(self, name: str, loss: Tensor, *, layer: int) -> None:
        """Add a loss, without its coefficient, to the sum of a layer (counted from 0)."""
        self._check_layer(layer)
        sums = self._sums.setdefault(name, {})
        sums[layer] = sums.get(layer, 0) + loss.detach().float().reshape(())

    def report(
        self,
        iteration: int,
        *,
        scale: float = 1.0,
        totals: MutableMapping[str, Any] | None = None,
        writer: Any = None,
        wandb_writer: Any = None,
        per_layer: bool = False,
    ) -> dict[str, float]:
        """Write each loss's mean over the layers, return those means, and clear the sums.

        If the tracker has groups, all of their ranks call this, and all get the same values.

        Args:
            scale: Multiplies every value; usually 1 / the number of micro-batches.
            totals: Each mean is added to its entry, as a tensor.
            writer: Has TensorBoard's `add_scalar(name, value, iteration)`.
            wandb_writer: Has W&B's `log(values, iteration)`.
            per_layer: Also write `moe/<name>_layer_<i>`.
        """
        table = self._reduced(self.pipeline_group, self.data_parallel_group)
        layers = self._counted_layers(table)
        means = self._write(table, layers, iteration, scale, writer, wandb_writer, per_layer)
        if totals is not None:
            for name, mean in means.items():
                totals[name] = totals.get(name, 0) + mean
        return {name: mean.item() for name, mean in means.items()}

    def clear(self) -> None:
        """Set every sum to zero. The names stay, so a quiet step reports zeros."""
        for sums in self._sums.values():
            sums.clear()

    def _check_layer(self, layer: int) -> None:
        if not 0 <= layer < self.num_layers:
            raise ValueError(f"layer {layer} is out of the range 0..{self.num_layers - 1}")

    def _counted_layers(self, table: Table) -> int:
        """The table may have more layers than this stage knows of."""
        return max(map(len, table.values()), default=0) - len(self.noop_layers)

    def _write(
        self,
        table: Table,
        counted_layers: int,
        iteration: int,
        scale: float,
        writer: Any,
        wandb_writer: Any,
        per_layer: bool,
    ) -> dict[str, Tensor]:
        """Returns the means, and clears the sums."""
        means, scalars = {}, {}
        for name, row in table.items():
            device = next((value.device for value in self._sums.get(name, {}).values()), None)
            values = torch.tensor(row, dtype=torch.float32, device=device) * scale
            means[name] = values.sum() / max(counted_layers, 1)
            scalars[name] = means[name].item()
            if per_layer:
                scalars |= {f"moe/{name}_layer_{i}": v for i, v in enumerate(values.tolist())}
        if writer is not None:
            for name, value in scalars.items():
                writer.add_scalar(name, value, iteration)
        if wandb_writer is not None and scalars:
            wandb_writer.log(scalars, iteration)
        self.clear()
        return means

    def _reduced(self, stages: ProcessGroup | None, replicas: ProcessGroup | None) -> Table:
        table: Table = {}
        for name in sorted(self._sums):  # the same order on every rank
            row = [float(self._sums[name].get(layer, 0)) for layer in range(self.num_layers)]
            table |= _reduce({name: row}, *self._own_groups.get(name, (None, None)))
        return _reduce(table, stages, replicas)


def _reduce(table: Table, sum_over: ProcessGroup | None, mean_over: ProcessGroup | None) -> Table:
    if sum_over is not None:
        table = _total(gather_json(table, sum_over))
    if mean_over is not None:
        total = _total(gather_json(table, mean_over))
        table = {name: [value / mean_over.size() for value in total[name]] for name in total}
    return table


def _total(tables: list[Table]) -> Table:
    """A stage without experts knows no names, and perhaps not the number of layers."""
    total = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        rows = (table.get(name, ()) for table in tables)
        total[name] = [sum(values) for values in itertools.zip_longest(*rows, fillvalue=0.0)]
    return total
