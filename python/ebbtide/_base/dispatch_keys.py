"""Changes a living tensor's class, together with the keys that lead to `__torch_dispatch__`."""

import ctypes
import functools
import threading
from typing import Any

import torch

from . import torch_private

# A TensorImpl is longer than this, and has its dispatch keys near its end.
_SEARCHED_BYTES = 192


lock = threading.RLock()
#: By a tensor's id, the class that it has under its cover.
_covered: dict[int, Any] = {}


def can_be_set() -> bool:
    return _find() is not None


def class_of(value: object) -> Any:
    return _covered.get(id(value), type(value))


def set_class(tensor: torch.Tensor, kind: Any) -> None:
    with lock:
        if id(tensor) in _covered:
            _covered[id(tensor)] = kind
        else:
            _show_class(
                tensor, kind, kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            )


def is_covered(tensor: torch.Tensor) -> bool:
    return id(tensor) in _covered


def cover(tensor: torch.Tensor, kind: type) -> None:
    """Show this dispatching class, whatever the tensor's own is or becomes. Keep it alive."""
    with lock:
        _covered.setdefault(id(tensor), type(tensor))
        _show_class(tensor, kind, True)


def uncover(tensor: torch.Tensor) -> None:
    with lock:
        if kind := _covered.pop(id(tensor), None):
            set_class(tensor, kind)


def _show_class(tensor: torch.Tensor, kind: type, dispatches: bool) -> None:
    """At no moment has the tensor the keys without a class that answers them."""
    if not dispatches:
        _set_dispatching(tensor, False)
    tensor.__class__ = kind
    if dispatches:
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
