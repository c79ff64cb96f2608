"""Gives weights one class for as long as compiled code may look at them.

Compiled code checks the classes of its inputs, and would be compiled anew whenever a weight is
guarded, gated or held. It also cannot trace those classes. A veiled tensor looks to the compiler
like an ordinary one. Other code, as at a graph break, lifts the veil for each operator.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch

from . import dispatch_keys, torch_private
from .tensors import plain_type, tensors_in

# These reach a tensor's bytes without an operator.
_DIRECT_METHODS = ("data_ptr", "numpy", "tolist", "__deepcopy__", "__reduce_ex__", "__repr__")

#: The ids of the tensors that are veiled, or will be again.
_wanted: set[int] = set()

can_veil = dispatch_keys.can_be_set


def any_veiled() -> bool:
    return bool(_wanted)


@contextmanager
def veiled(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    own = [t for t in tensors if id(t) not in _wanted and _is_passive(plain_type(t))]
    try:
        _wanted.update(map(id, own))
        _cover(own)
        yield
    finally:
        with dispatch_keys.lock:
            _wanted.difference_update(map(id, own))
            for tensor in own:
                dispatch_keys.uncover(tensor)


@contextmanager
def lifted(values: Iterable[object]) -> Iterator[None]:
    own = [t for t in tensors_in(values) if dispatch_keys.is_covered(t)] if _wanted else []
    try:
        for tensor in own:
            dispatch_keys.uncover(tensor)
        yield
    finally:
        _cover(own)


def _is_passive(kind: Any) -> bool:
    """Else its class has a say in PyTorch's calls, which the compiler must see."""
    return kind is torch.Tensor or kind.__torch_function__ is torch.nn.Parameter.__torch_function__


def _cover(tensors: list[torch.Tensor]) -> None:
    with dispatch_keys.lock:
        for tensor in tensors:
            if id(tensor) in _wanted:
                dispatch_keys.cover(tensor, _veil_of(plain_type(tensor)))


class _Dispatch:
    """The compiler asks the class for `__torch_dispatch__`, and the dispatcher asks the tensor."""

    def __get__(self, tensor: torch.Tensor | None, kind: type) -> Any:
        if tensor is None:
            return torch.Tensor.__torch_dispatch__
        return MethodType(_call_lifted, kind)


@torch_private.disable_dynamo
def _call_lifted(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    with lifted([*args, *kwargs.values()]), torch_private.no_subclass_function():
        return func(*args, **kwargs)


def _lifting(name: str) -> Any:
    @torch_private.disable_dynamo
    def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with lifted([tensor]):
            return getattr(tensor, name)(*args, **kwargs)

    return method


@functools.cache
def _veil_of(kind: type) -> type:
    members = {name: _lifting(name) for name in _DIRECT_METHODS} | {
        "__slots__": (),
        "__module__": kind.__module__,
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),
        "__torch_function__": torch.nn.Parameter.__torch_function__,
        "__torch_dispatch__": _Dispatch(),
        "_ebbtide_stands_for": kind,
    }
    veil: type = type(kind)(kind.__name__, (kind,), members)
    return veil
