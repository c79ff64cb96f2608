"""AdamW and the gradient norm on a device, by PyTorch's kernels for lists of tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import torch_private
from .._base.torch_private import copy_each
from .._pager.update import Arrays, UpdateOptions
from . import packed
from .scratch import gathered

# A kernel on fewer elements takes less time than its launch.
_FEW = 1 << 18


def scratch_bytes(arrays: Arrays) -> int:
    """About what an update allocates for each element."""
    return 8 if arrays[-1] is None else 32


def sorted_for_kernels(tensors: dict[int, Tensor]) -> Iterable[dict[int, Tensor]]:
    """By device and type, without those that are empty."""
    alike: dict[tuple[int, torch.dtype], dict[int, Tensor]] = {}
    for key, tensor in tensors.items():
        if tensor.numel():
            alike.setdefault((tensor.get_device(), tensor.dtype), {})[key] = tensor
    return alike.values()


def norms(arrays: Sequence[Tensor]) -> Sequence[Tensor]:
    """Of contiguous arrays of one type and device, none empty. Each is summed on its own, so its
    norm does not depend on the others."""
    found: Sequence[Tensor] = torch_private.norm_of_each(arrays, 2, dtype=torch.float32)
    return found


def update(slices: Iterable[tuple[Sequence[Any], Arrays]]) -> None:
    """Of `UpdateOptions` and flat arrays on one device. No element depends on where they were cut,
    or on which came together.

    All is allocated before anything changes for good, so that it can be tried again.
    """
    alike: dict[tuple[Any, ...], list[Arrays]] = {}
    for options, arrays in slices:
        kind = options, arrays[0].dtype, arrays[1].dtype, arrays[2].dtype, arrays[4] is None
        alike.setdefault(kind, []).append(arrays)
    for finish in [_begin(UpdateOptions(*kind[0]), members) for kind, members in alike.items()]:
        finish()


def _begin(options: UpdateOptions, members: Sequence[Arrays]) -> Callable[[], None]:
    columns = zip(*members, strict=True)
    parameters, gradients, exp_avgs, exp_avg_sqs, largest, masters, _, scales = columns
    has_masters, amsgrad = masters[0] is not None, largest[0] is not None
    unpacked: list[packed.Masters | packed.Moments] = []
    if has_masters and masters[0].dtype is torch.int16:
        unpacked.append(joined := packed.Masters(parameters, masters))
        masters = joined.weights
    elif has_masters:
        _follow(parameters, masters)
    if scales[0] is not None:
        unpacked.append(moments := packed.Moments(exp_avgs, exp_avg_sqs, scales))
        exp_avgs, exp_avg_sqs = moments.exp_avgs, moments.exp_avg_sqs
    if options.gradient_scale != 1:
        gradients = torch_private.product_of_each(gradients, options.gradient_scale)
    if gradients[0].dtype is not torch.float32:
        _, gradients = gathered(gradients, torch.float32)
    step = gradients[0].new_full((), options.step)

    def finish() -> None:
        torch_private.fused_adamw(
            masters if has_masters else parameters,
            gradients,
            exp_avgs,
            exp_avg_sqs,
            largest if amsgrad else [],
            [step] * len(parameters),
            lr=options.lr,
            beta1=options.beta1,
            beta2=options.beta2,
            weight_decay=options.weight_decay,
            eps=options.eps,
            amsgrad=amsgrad,
            maximize=bool(options.maximize),
        )
        if has_masters:
            copy_each(parameters, masters)
        for state in unpacked:
            state.store()

    return finish


def _follow(parameters: Sequence[Tensor], masters: Sequence[Tensor]) -> None:
    """Have the master weights follow what has been written into the parameters. No kernel chooses
    within lists, so the short arrays are joined for it."""
    long: list[tuple[Tensor, Tensor]] = []
    short: list[tuple[Tensor, Tensor]] = []
    for pair in zip(parameters, masters, strict=True):
        (short if pair[0].numel() < _FEW else long).append(pair)
    if long:
        _follow_each(*zip(*long, strict=True))
    if short:
        _follow_joined(*zip(*short, strict=True))


def _follow_joined(parameters: Sequence[Tensor], masters: Sequence[Tensor]) -> None:
    counts = [parameter.numel() for parameter in parameters]
    joined = torch.cat(list(masters))
    is_same = _have_same_bits(joined.to(parameters[0].dtype), torch.cat(list(parameters)))
    widened = torch.empty_like(joined)
    copy_each(widened.split_with_sizes(counts), list(parameters))
    torch.where(is_same, joined, widened, out=joined)
    copy_each(list(masters), joined.split_with_sizes(counts))


def _follow_each(parameters: Sequence[Tensor], masters: Sequence[Tensor]) -> None:
    _, rounded = gathered(masters, parameters[0].dtype)
    _, widened = gathered(parameters, torch.float32)
    for parameter, master, narrow, wide in zip(parameters, masters, rounded, widened, strict=True):
        torch.where(_have_same_bits(narrow, parameter), master, wide, out=master)


def _have_same_bits(a: Tensor, b: Tensor) -> Tensor:
    return a.view(torch.int16) == b.view(torch.int16)
