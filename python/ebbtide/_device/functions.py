"""What PyTorch's functions do with their arguments, as far as paging is concerned.

A function that is in no list here is taken to read and write all of them, which is always right.
"""

from typing import Any

import torch

from .._base import torch_private

# They look at no element, or only make a view. Nor does any property, unless it exports.
_WITHOUT_ELEMENTS = frozenset(
    """
    __dir__ __len__ __iter__ dim ndimension numel nelement size stride storage_offset
    element_size get_device is_contiguous is_floating_point is_complex is_conj is_neg is_inference
    is_signed is_same_size requires_grad_ retain_grad
    register_hook register_post_accumulate_grad_hook backward grad detach detach_ view view_as t
    transpose permute squeeze unsqueeze expand expand_as narrow select split chunk unbind as_strided
    unflatten empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_zeros
    new_ones new_full alias slice
    """.split()  # noqa: SIM905
).union(torch_private.METHODS_WITHOUT_ELEMENTS)
#: They share the memory with another library, for as long as that likes.
EXPORTING = ("__dlpack__", "__cuda_array_interface__")
_GIVING_ADDRESSES = frozenset(
    ("data_ptr", "const_data_ptr", "storage", "untyped_storage", "record_stream")
).union(EXPORTING, [torch_private.TYPED_STORAGE])


def name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", "")
    getter = getattr(getattr(func, "__self__", None), "fget", None)
    if name == "__get__" and getattr(getter, "__name__", None) in EXPORTING:
        return "__cuda_array_interface__"
    return name


def needs_elements(name: str, args: tuple[Any, ...]) -> bool:
    if name == "__getitem__":
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        return not all(type(index) in (int, slice, type(None), type(...)) for index in indices)
    return name not in _WITHOUT_ELEMENTS and name not in ("__get__", "__set__", "__delete__")


def operator_needs_elements(operator: Any) -> bool:
    """The same for one that the dispatcher has reached."""
    return (
        operator.namespace != "aten"
        or torch_private.operator_name(operator) not in _WITHOUT_ELEMENTS
    )


def outlasts_the_call(func: Any, name: str) -> bool:
    """Whether the memory may be used afterwards: by its address, or on a stream of NCCL's."""
    module = getattr(func, "__module__", None) or ""
    is_collective = module.startswith("torch.distributed") or "c10d" in module
    return name in _GIVING_ADDRESSES or is_collective


def may_write(name: str, kwargs: dict[str, Any]) -> bool:
    return name.partition(".")[0].endswith("_") or "out" in kwargs or "inplace" in kwargs


def one_by_one(name: str, args: tuple[Any, ...]) -> list[tuple[Any, ...]] | None:
    """For an operator on lists of several tensors: its arguments for each of them alone."""
    if not name.startswith(torch_private.LIST_PREFIXES):
        return None
    count = max((len(arg) for arg in args if isinstance(arg, list | tuple)), default=0)
    if count < 2 or any(isinstance(arg, torch.Tensor) and arg.numel() > 1 for arg in args):
        return None
    return [
        tuple(arg[i : i + 1] if isinstance(arg, list | tuple) else arg for arg in args)
        for i in range(count)
    ]
