"""Reads and writes a tensor that has left where it lies, without a trip through the device."""

from typing import Any, cast

import torch

from .. import _native
from .._base import torch_private
from .._base.tensors import has_strides, is_dense, is_plain
from .._pager import paging
from . import vendors
from .blocks import block_of


def call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The result of a tensor's method, or None if that needs the tensor on the device."""
    with torch_private.no_subclass_function():
        if name == "copy_" and len(args) > 1:
            return _copy(*args[:2])
        if name == "contiguous" and len(args) == 1 and not kwargs and args[0].is_contiguous():
            return cast(torch.Tensor, args[0])
        if name in ("to", "cpu", vendors.current().device_type) and args and _has_left(args[0]):
            return _move(args[0], _destination(name, args, kwargs))
    return None


def _has_left(value: object) -> bool:
    block = block_of(value) if isinstance(value, torch.Tensor) else None
    return block is not None and not block.contents.address


def _is_one_span(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg())


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    return int(tensor.storage_offset()) * tensor.itemsize, tensor.nbytes


def _is_counterpart(other: Any, away: torch.Tensor) -> bool:
    """Laid out alike, and on the CPU or the very same bytes, as in a load of its own state_dict."""
    is_same = _has_left(other) and (block_of(other), _span(other)) == (block_of(away), _span(away))
    if not ((is_same or is_plain(other)) and _is_one_span(other)):
        return False
    alike = (other.dtype, other.shape) == (away.dtype, away.shape)
    return alike and has_strides(other, away.stride())


def _copy(target: torch.Tensor, source: Any) -> torch.Tensor | None:
    write = _has_left(target)
    away, host = (target, source) if write else (source, target)
    if not (_has_left(away) and _is_one_span(away) and _is_counterpart(host, away)):
        return None
    if torch.is_grad_enabled() and (away.requires_grad or host.requires_grad):
        return None
    if host.is_cpu and away.numel() and (block := block_of(away)):
        with paging.resident(host, write=not write):
            block.scheduler.call(
                _native.device_copy, block.handle, *_span(away), host.data_ptr(), write
            )
    torch.autograd.graph.increment_version(target)
    return target


def _destination(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
    """None if the call changes more than the device."""
    tensor, *options = args
    if name != "to":
        is_bare = not kwargs and options in ([], [None])
        return torch.device(name) if is_bare else None
    try:
        device, dtype, _, memory_format = torch_private.parse_to(*options, **kwargs)
    except (TypeError, RuntimeError):  # it does not take `copy`
        return None
    keeps_the_rest = dtype in (None, tensor.dtype) and memory_format is None
    return (device or tensor.device) if keeps_the_rest else None


def _move(tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor | None:
    if device == torch.device(tensor.device.type):
        device = vendors.current().current_device()
    if device == tensor.device:
        return tensor
    if device != torch.device("cpu") or not _is_one_span(tensor):
        return None
    if not (torch.is_grad_enabled() and tensor.requires_grad):
        return _on_host(tensor)
    result: torch.Tensor = _ToHost.apply(tensor)
    return result


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return copy.copy_(tensor) if _copy(copy, tensor) is None else copy


class _ToHost(torch.autograd.Function):
    @staticmethod
    def forward(tensor: torch.Tensor) -> torch.Tensor:
        return _on_host(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.device = inputs[0].device

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0].to(ctx.device)
