"""Guards a tensor whose bytes are out of date, so that its first use has them made right.

A guard has three parts, since there are three ways to a tensor's bytes:

- Python's way. The tensor's class becomes a subclass with `__torch_function__`. The call is made
  again once the guard is off, so it takes the path that it takes with no session.
- The dispatcher's, which `torch.tensor(weight)`, TorchScript and autograd take. The tensor gets the
  dispatch keys of a subclass with `__torch_dispatch__`.
- Its bare address, as an extension in C++ takes it. Nothing can step in there, so the address is
  withheld: asking for it raises.
"""

import functools
import sys
from typing import Any, Protocol

import torch
from torch import nn

from .._base import dispatch_keys, torch_private
from .._base.tensors import plain_type, tensors_in

_WITHHELD = (
    "Ebbtide has put off a change to this tensor, and this access goes around PyTorch's operators. "
    "Pass tensor.data instead of the tensor itself."
)
_NEW_PARAMETER = nn.Parameter.__new__.__code__

# These methods and properties tell nothing of the elements, and give no way to them.
_WITHOUT_ELEMENTS = frozenset(
    """
    __len__ device dim dtype element_size grad grad_dtype grad_fn
    is_conj is_contiguous is_cpu is_cuda is_floating_point is_inference is_leaf is_meta is_neg
    is_nested is_npu is_quantized is_sparse itemsize layout nbytes ndim numel requires_grad
    requires_grad_ shape size storage_offset stride
    """.split()  # noqa: SIM905
).union(torch_private.METHODS_WITHOUT_ELEMENTS, torch_private.PROPERTIES_WITHOUT_ELEMENTS)


class Keeper(Protocol):
    """Knows what a guarded tensor is waiting for."""

    def reveal(self, tensor: torch.Tensor) -> None:
        """Make the tensor's bytes right, and release it."""

    def zero(self, tensor: torch.Tensor) -> bool:
        """Make the tensor zeros without that work, and release it. False if that cannot be done."""


_keepers: dict[int, Keeper] = {}


def can_guard(tensor: torch.Tensor) -> bool:
    """Not if its class has a say of its own in PyTorch's calls."""
    kind = plain_type(tensor)
    is_passive = kind is torch.Tensor or (
        kind.__torch_function__ is nn.Parameter.__torch_function__
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )
    can_withhold = torch_private.allow_address is not None
    return is_passive and can_withhold and dispatch_keys.can_be_set()


def is_guarded(value: object) -> bool:
    return hasattr(dispatch_keys.class_of(value), "_ebbtide_guards")


def guard(tensor: torch.Tensor, keeper: Keeper) -> None:
    """The keeper must release the tensor, or forget it when it dies. Repeating does no harm."""
    _keepers[id(tensor)] = keeper
    kind = dispatch_keys.class_of(tensor)
    dispatch_keys.set_class(tensor, kind if is_guarded(tensor) else _guarded_class(kind))


def release(tensor: torch.Tensor) -> None:
    if is_guarded(tensor):
        dispatch_keys.set_class(tensor, dispatch_keys.class_of(tensor)._ebbtide_guards)
    forget(id(tensor))


def forget(tensor_id: int) -> None:
    _keepers.pop(tensor_id, None)


def withhold_address(storage_id: int, withheld: bool) -> None:
    """This breaks an operator that another thread began before the guard was on."""
    if withheld:
        torch_private.forbid_address(storage_id, _WITHHELD)
    else:
        torch_private.allow_address(storage_id)


@functools.cache
def _guarded_class(kind: type) -> Any:
    stands_for = getattr(kind, "_ebbtide_stands_for", kind)
    members: dict[str, Any] = {
        "__slots__": (),
        "__module__": kind.__module__,
        # Copies are made with type(tensor)(...).
        "__new__": lambda _, *args, **kwargs: stands_for(*args, **kwargs),
        "__torch_function__": classmethod(_torch_function),
        "__torch_dispatch__": classmethod(_reveal_and_call),
        "detach": _detach,
        "_ebbtide_guards": kind,
        "_ebbtide_stands_for": stands_for,
    }
    guarded: Any = type(kind)(kind.__name__, (kind,), members)
    if stands_for is torch.Tensor:  # or clipping would choose other kernels, which round otherwise
        torch_private.clipping_types.append(guarded)
    return guarded


@torch_private.disable_dynamo
def _torch_function(kind: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", "")
    if name in _WITHOUT_ELEMENTS:
        with torch_private.no_subclass_function():
            return func(*args, **(kwargs or {}))
    if name == "zero_" and (keeper := _keepers.get(id(args[0]))) and keeper.zero(args[0]):
        return args[0]
    return _reveal_and_call(kind, func, types, args, kwargs)


@torch_private.disable_dynamo
def _reveal_and_call(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    for tensor in tensors_in([*args, *kwargs.values()]):
        _reveal(tensor)
    return func(*args, **kwargs)


def _reveal(tensor: torch.Tensor) -> None:
    if is_guarded(tensor) and (keeper := _keepers.get(id(tensor))):
        keeper.reveal(tensor)


def _detach(tensor: torch.Tensor) -> torch.Tensor:
    """`nn.Parameter(tensor)` takes a guarded one for a custom class, which `detach` must keep."""
    _reveal(tensor)
    detached = tensor.detach()
    if sys._getframe(1).f_code is _NEW_PARAMETER and type(tensor) is nn.Parameter:
        return nn.Parameter(detached, requires_grad=False)
    return detached
