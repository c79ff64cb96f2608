"""Changes a living tensor's class, together with the keys that lead to `__torch_dispatch__`."""

import ctypes
import functools
from typing import Any

import torch

from . import torch_private

# A TensorImpl is longer than this, and has its dispatch keys near its end.
_SEARCHED_BYTES = 192


def can_be_set() -> bool:
    return _find() is not None


def set_class(tensor: torch.Tensor, kind: Any) -> None:
    """At no moment has the tensor the keys without a class that answers them."""
    if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        _set_dispatching(tensor, False)
        tensor.__class__ = kind
    else:
        tensor.__class__ = kind
        _set_dispatching(tensor, True)


def _set_dispatching(tensor: torch.Tensor, on: bool) -> None:
    if found := _find():
        offset, mask = found
        keys = ctypes.c_uint64.from_address(_implementation(tensor) + offset)
        keys.value = keys.value | mask if on else keys.value & ~mask


def _implementation(tensor: torch.Tensor) -> int:
    with torch_private.no_torch_function():
        return torch_private.implementation(tensor)


@functools.cache
def _find() -> tuple[int, int] | None:
    """Where a TensorImpl has its dispatch keys, and those that lead to `__torch_dispatch__`.

    PyTorch sets them only when it makes a tensor. Their place is found by comparing a tensor that
    has them with one that has not, and if that fails no tensor gets them.
    """

    class Dispatching(torch.Tensor):
        __torch_dispatch__: Any = classmethod(lambda *_, **__: NotImplemented)

    with torch_private.no_torch_function(), torch_private.no_torch_dispatch():
        plain = torch.empty(0, device="cpu")
        pair = plain, torch_private.make_subclass(Dispatching, plain)
        wanted = [torch_private.dispatch_keys(tensor).raw_repr() for tensor in pair]
    for offset in range(0, _SEARCHED_BYTES, 8):
        words = [ctypes.c_uint64.from_address(_implementation(t) + offset).value for t in pair]
        if words == wanted:
            return offset, wanted[0] ^ wanted[1]
    return None
