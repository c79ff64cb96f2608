"""The gradient norm on a device."""

from collections.abc import Sequence

import torch

from .. import _native
from .._base import torch_private
from .._base.tensors import Role, flat, is_dense
from . import arithmetic
from .blocks import Block, block_of
from .kernels import elements_of


def sum_squares(gradients: Sequence[torch.Tensor]) -> float:
    blocks = dict(enumerate(map(_block_filled_by, gradients)))
    paged = {index: block for index, block in blocks.items() if block}
    norms = _norms({i: _in_a_row(gradients[i]) for i in blocks if i not in paged})
    norms |= _norms_of_present(paged)
    norms |= {index: _ask(block) for index, block in paged.items() if index not in norms}
    by_device: dict[int, list[torch.Tensor]] = {}
    for _, norm in sorted(norms.items()):
        by_device.setdefault(norm.get_device(), []).append(norm)
    values = (torch.stack(found).tolist() for found in by_device.values())
    return sum((value * value for found in values for value in found), 0.0)


def _block_filled_by(gradient: torch.Tensor) -> Block | None:
    block = block_of(gradient)
    if block is None or block.role != Role.GRADIENT or block.is_fixed:
        return None
    with torch_private.no_subclass_function():
        facts = gradient.dtype, gradient.nbytes
    return block if facts == (block.contents.dtype, block.contents.size_bytes) else None


def _in_a_row(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.is_contiguous():
        return gradient
    return flat(gradient) if is_dense(gradient) else gradient.contiguous()


def _norms(arrays: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    norms: dict[int, torch.Tensor] = {}
    for alike in arithmetic.sorted_for_kernels(arrays):
        norms.update(zip(alike, arithmetic.norms(list(alike.values())), strict=True))
    return norms


def _norms_of_present(blocks: dict[int, Block]) -> dict[int, torch.Tensor]:
    """All but the first, which is left to the scheduler so that it learns that norms are wanted."""
    if not blocks:
        return {}
    (_, first), *rest = blocks.items()
    present = {i: b for i, b in rest if b.scheduler is first.scheduler and b.contents.address}
    loan = present and first.scheduler.acquire(list(present.values()), first.key + 4, False)
    try:
        return _norms({index: elements_of(block.contents) for index, block in present.items()})
    finally:
        del loan


def _ask(block: Block) -> torch.Tensor:
    """Most were summed as they left."""
    block.scheduler.settle()
    block.scheduler.call(_native.device_sum_squares, block.handle)
    assert block.contents.norm is not None
    return block.contents.norm
