"""Translates between tensors and the addresses, ranges and codes that the C library takes."""

import enum
import functools
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeGuard

import torch

from .. import _native
from . import torch_private
from .ranks import is_dtensor

#: The address of a storage, and the offset and size of a part of it, in bytes.
ByteRange = tuple[int, int, int]

#: As the first argument of a native call: it is meant for RAM, not for a device.
RAM = None

#: A size that reaches to the end of a storage.
TO_THE_END = 2**64 - 1

#: EBB_SMALLEST_BLOCK_BYTES: anything smaller stays on the C heap.
SMALLEST_BLOCK_BYTES = 32 << 10

#: ebb_dtype
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class Role(enum.IntEnum):
    """ebb_role"""

    PARAMETER = 1
    GRADIENT = 2
    OPTIMIZER = 3


class Activity(enum.IntEnum):
    """ebb_activity"""

    IDLE = 0
    AWAITING_BACKWARD = 1
    EVALUATING = 2
    FORWARD = 3
    BACKWARD = 4
    UPDATING = 5


class Vigil(enum.IntEnum):
    """ebb_vigil"""

    AWAKE = 0
    RECORDING = 1
    RESTING = 2


def is_ordinary(value: object) -> TypeGuard[torch.Tensor]:
    """Whether this is a tensor whose elements are simply bytes, on whatever device."""
    return (
        isinstance(value, torch.Tensor)
        and not torch.nn.parameter.is_lazy(value)
        and plain_type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
        and not torch_private.is_zero_tensor(value)
        and torch_private.has_storage(value)
        and not torch_private.is_wrapped_by_functorch(value)
    )


def is_plain(value: object) -> TypeGuard[torch.Tensor]:
    return is_ordinary(value) and value.is_cpu


def plain_type(tensor: torch.Tensor) -> Any:
    """What a tensor's type is when no session guards it, or pages it on a device."""
    return getattr(type(tensor), "_ebbtide_stands_for", type(tensor))


def base_or_itself(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (base := torch_private.view_base(tensor)) is None else base


def is_weight(tensor: torch.Tensor) -> bool:
    """A parameter, or a view of one."""
    return any(
        isinstance(each, torch.nn.Parameter) for each in (tensor, torch_private.view_base(tensor))
    )


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Its bytes are in other tensors, as a quantized weight's are. A DTensor does not count, since
    FSDP and tensor parallelism move its part by themselves."""
    return hasattr(type(tensor), "__tensor_flatten__") and not is_dtensor(tensor)


def inner_tensors(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors, with each wrapper replaced by those that it wraps."""
    found = []
    for tensor in tensors:
        wrapper: Any = tensor
        if is_wrapper(tensor):
            parts = (getattr(tensor, name) for name in wrapper.__tensor_flatten__()[0])
            found += inner_tensors(part for part in parts if isinstance(part, torch.Tensor))
        else:
            found.append(tensor)
    return found


def is_movable(value: object) -> TypeGuard[torch.Tensor]:
    return is_plain(value) and value.untyped_storage().nbytes() >= SMALLEST_BLOCK_BYTES


def has_other_holders(tensor: torch.Tensor, *, tensors: int = 1) -> bool:
    """Whether its storage is held by more than so many tensors. An array holds it through one."""
    uses, references = _holders(tensor)
    own_uses, own_references = _holders_when_alone()
    return uses >= own_uses + tensors or references > own_references


def _holders(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return torch_private.storage_use_count(torch_private.implementation(storage)), sys.getrefcount(
        storage
    )


@functools.cache
def _holders_when_alone() -> tuple[int, int]:
    with torch_private.no_torch_function(), torch_private.no_torch_dispatch():
        return _holders(torch.empty(1, device="cpu"))


def storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def span_count(tensor: torch.Tensor) -> int:
    """From a tensor's first element to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel()
    return 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))


def byte_range(tensor: torch.Tensor) -> ByteRange:
    width = tensor.element_size()
    return storage_address(tensor), int(tensor.storage_offset()) * width, span_count(tensor) * width


class Layout(NamedTuple):
    """All that makes a tensor of a storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    @property
    def size_bytes(self) -> int:
        """If it is dense."""
        return math.prod(self.shape) * self.dtype.itemsize

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


def place_of(tensor: torch.Tensor) -> tuple[int, Layout]:
    """Equal for tensors that view the same bytes in the same way."""
    return torch_private.storage_id(tensor), Layout.of(tensor)


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's elements, in the order of their addresses."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    """Also those in lists and tuples, which PyTorch's parser looks into."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def storage_of(handle: "_native.Handle") -> torch.UntypedStorage:
    return torch.frombuffer(handle, dtype=torch.uint8).untyped_storage()


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill their range, in any order, with no gap and no overlap."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return tensor.stride() if is_dense(tensor) else contiguous_strides(tensor.shape)


def has_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> bool:
    """The stride of a dimension of one element means nothing."""
    own = tensor.stride()
    return own == strides or all(
        length <= 1 or a == b for length, a, b in zip(tensor.shape, own, strides, strict=True)
    )
