"""Recognises DDP, FSDP and pipeline stages, without importing what the user has not."""

import dataclasses
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from torch import nn

from .._base import torch_private
from .._base.errors import Error
from .._base.tensors import Activity
from .._pager.pager import Pager
from .._pager.policy import Policy
from .paged_operators import PagedOperators

if TYPE_CHECKING:
    from torch.distributed.pipelining import PipelineStage

Model: TypeAlias = "nn.Module | PipelineStage | Sequence[nn.Module | PipelineStage]"


def _is_instance(value: object, package: str, name: str) -> bool:
    kind = getattr(sys.modules.get(package), name, None)
    return kind is not None and isinstance(value, kind)


def is_fully_sharded(module: nn.Module) -> bool:
    return _is_instance(module, "torch.distributed.fsdp", "FSDPModule")


def is_stage(value: object) -> bool:
    return _is_instance(value, *torch_private.PIPELINE_STAGE)


def check_supported(model: nn.Module) -> None:
    for module in model.modules():
        if _is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
            raise Error(
                "FullyShardedDataParallel is not supported, since it rebinds and frees weights "
                "unannounced. Use torch.distributed.fsdp.fully_shard"
            )
        if _is_instance(module, "ebbtide.moe._local_experts", "LocalExperts"):
            cast(Any, module).check_within(model)


def chunks_and_stages(model: object) -> tuple[list[nn.Module], list[Any]]:
    """Of a module, a pipeline stage, or a list of either."""
    parts: Sequence[Any] = model if isinstance(model, list | tuple) else [model]
    chunks = [part.submod if is_stage(part) else part for part in parts]
    for chunk in chunks or [model]:
        if not isinstance(chunk, nn.Module):
            raise TypeError(
                "model must be a torch.nn.Module, a pipeline stage, or a list of either, not "
                f"{type(chunk).__name__}"
            )
    return chunks, list(filter(is_stage, parts))


def for_pipeline(policy: Policy, chunk_count: int, stages: Sequence[Any]) -> Policy:
    """The policy, with what the attached pipeline knows of itself filled in."""
    known = {"chunks": chunk_count} if stages or chunk_count > 1 else {}
    if stages:
        known |= {"stage": stages[0].group_rank, "stages": stages[0].group_size}
    for name, value in known.items():
        if getattr(policy, name) not in (value, getattr(Policy, name)):
            raise ValueError(
                f"the policy says {name}={getattr(policy, name)}, but the pipeline has {value}"
            )
    return dataclasses.replace(policy, **known)  # type: ignore[arg-type]


def follow_stage(pager: Pager, stage: Any, undo: ExitStack) -> None:
    """Tell the pager what a schedule does outside the stage's module."""
    kind = type(stage)

    def forward_one_chunk(*args: Any, **kwargs: Any) -> Any:
        pager.rehearsing = False
        return kind.forward_one_chunk(stage, *args, **kwargs)

    def scale_grads(*args: Any, **kwargs: Any) -> None:
        with pager.apart(Activity.UPDATING), PagedOperators(pager):
            kind.scale_grads(stage, *args, **kwargs)

    # Before its first micro-batch, a schedule runs the model to learn the shapes.
    pager.rehearsing = True
    stage.forward_one_chunk, stage.scale_grads = forward_one_chunk, scale_grads
    for name in ("forward_one_chunk", "scale_grads"):
        undo.callback(vars(stage).pop, name, None)
