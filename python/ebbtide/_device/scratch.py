"""Copies of many arrays in one allocation, so that one kernel can work on all of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.torch_private import copy_each
from .._pager.update import STATE_GROUP


def gathered(
    arrays: Sequence[Tensor], dtype: torch.dtype, *, clears_gaps: bool = False
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The whole, and each copy. Each begins a group, which also lets the kernels load vectors."""
    counts = [array.numel() for array in arrays]
    lengths = [count + -count % STATE_GROUP for count in counts]
    whole = arrays[0].new_empty(sum(lengths), dtype=dtype)
    copies: tuple[Tensor, ...] = whole.split_with_sizes(lengths)
    if lengths != counts:
        copies = tuple(copy[:count] for copy, count in zip(copies, counts, strict=True))
        if clears_gaps:
            whole.zero_()
    copy_each(copies, list(arrays))
    return whole, copies
