"""Makes PyTorch's total norm, and so its clipping, cover the experts of all ranks.

Each rank would otherwise clip by another factor, and the weights that they share would drift apart.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor

from .._base import torch_private
from .._base.errors import Error
from ._collectives import gather_json
from ._experts import Experts
from ._placement import Seating

#: The number of a matrix within its expert, and that expert's seat on this rank.
_Place = tuple[int, int]

_covered: weakref.WeakSet[Experts] = weakref.WeakSet()


def cover(experts: Experts) -> None:
    _wrap_stock_function()
    _covered.add(experts)


@functools.cache
def _wrap_stock_function() -> None:
    # Programs have imported it under names of their own by now. So it stays the same object, and
    # what changes is the function that its no-grad wrapper calls.
    cell = torch_private.no_grad_cell(torch.nn.utils.get_total_norm)
    cell.cell_contents = functools.partial(_total_norm, cell.cell_contents)


def _total_norm(
    stock: Callable[..., Tensor],
    /,
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """A norm of norms, in which each layer's own experts give way to the norms of all of them."""
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if _covered and len(tensors) > 1:  # one matrix has its own norm
        norm = lambda tensor: stock(tensor, norm_type, False, *args, **kwargs)  # noqa: E731
        tensors = _with_all_experts(tensors, norm)
    return stock(tensors, norm_type, error_if_nonfinite, *args, **kwargs)


def _with_all_experts(tensors: list[Tensor], norm: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """In the order of a layer that is not spread, so that placement changes no bit."""
    places = {
        id(tensor): (experts, (number, seat))
        for experts in _covered
        for number, matrices in enumerate((experts.weight1, experts.weight2))
        for seat, matrix in enumerate(matrices)
        for tensor in (matrix, matrix.grad)
        if tensor is not None
    }
    shares: dict[Experts, dict[_Place, Tensor]] = {}
    for experts, place, tensor in ((*places[id(t)], t) for t in tensors if id(t) in places):
        shares.setdefault(experts, {})[place] = tensor
    result = []
    for tensor in tensors:
        if id(tensor) not in places:
            result.append(tensor)
        elif (experts := places[id(tensor)][0]) in shares:
            result += _norms_of_all_ranks(experts, shares.pop(experts), norm)
    return result


def _norms_of_all_ranks(
    experts: Experts, share: dict[_Place, Tensor], norm: Callable[[Tensor], Tensor]
) -> tuple[Tensor, ...]:
    for number in {number for number, _ in share}:
        matrices = enumerate((experts.weight1, experts.weight2)[number])
        if any(m.grad is not None and (number, seat) not in share for seat, m in matrices):
            raise Error(
                "a norm over some of this rank's experts has no counterpart on the other ranks: "
                "pass all of a layer's experts, or one tensor at a time"
            )
    seating = cast(Seating, experts.seating)
    own = torch.stack([norm(tensor) for tensor in share.values()])
    names = [(number, seating.own[seat]) for number, seat in share]
    parts = gather_json(list(zip(names, own.tolist(), strict=True)), seating.group)
    entries = sorted(entry for part in parts for entry in part)
    return own.new_tensor([value for _, value in entries]).unbind()
