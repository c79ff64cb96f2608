"""AdamW and the gradient norm on a device, by PyTorch's kernels, on flat tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from .._base import torch_private
from .._pager.memory import UpdateOptions


def norm(values: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = torch.linalg.vector_norm(values, dtype=torch.float32)
    return result


def update(options: UpdateOptions, arrays: Sequence[Any]) -> None:
    """Of the arrays of ebb_update_array, or None. No element depends on where they were cut.

    All is allocated before anything changes for good, so that it can be tried again.
    """
    parameter, gradient, exp_avg, exp_avg_sq, max_exp_avg_sq, master = arrays
    if master is not None:
        # The master weights follow what has been written into the parameter.
        follows = master.to(parameter.dtype).view(torch.int16) == parameter.view(torch.int16)
        torch.where(follows, master, parameter.float(), out=master)
        del follows
    if options.gradient_scale != 1:
        gradient = gradient * options.gradient_scale
    torch_private.fused_adamw(
        [parameter if master is None else master],
        [gradient.float()],
        [exp_avg],
        [exp_avg_sq],
        [] if max_exp_avg_sq is None else [max_exp_avg_sq],
        [exp_avg.new_full((), options.step)],
        lr=options.lr,
        beta1=options.beta1,
        beta2=options.beta2,
        weight_decay=options.weight_decay,
        eps=options.eps,
        amsgrad=max_exp_avg_sq is not None,
        maximize=bool(options.maximize),
    )
    if master is not None:
        parameter.copy_(master)
