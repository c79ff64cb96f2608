"""Nested state as JSON, with its tensors taken out and named. Nothing here can run stored code."""

import base64
import enum
import math
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._base import torch_private
from .._base.ranks import is_dtensor, local
from .._base.tensors import plain_type
from .shards import Box, check_placements, local_box
from .tensor_file import DTYPES, METADATA, Spec, TensorFile

_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def check_storable(tensor: torch.Tensor, name: str) -> None:
    if is_dtensor(tensor):
        check_placements(tensor, name)
        tensor = local(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"'{name}' is lazy and has no shape yet: run the model once first")
    if tensor.is_meta:
        raise ValueError(f"'{name}' is on the meta device and has no data: call to_empty() first")
    is_wrapper = plain_type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.is_nested or tensor.layout not in (torch.strided, torch.sparse_coo):
        kind = f"{'nested ' * tensor.is_nested}{type(tensor).__name__} of layout {tensor.layout}"
        raise TypeError(f"a checkpoint cannot hold '{name}', a {kind}")
    if tensor.dtype not in DTYPES.values():
        raise TypeError(f"a checkpoint cannot hold '{name}': safetensors lacks {tensor.dtype}")


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors: those that view the same bytes in the same way."""
    if tensor.is_sparse or local(tensor).numel() == 0:
        return id(tensor)
    tensor = local(tensor)
    view = (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())
    if tensor.is_cpu:
        return (tensor.device, tensor.data_ptr(), view)
    # A tensor that has left its device has no address.
    return (tensor.device, torch_private.storage_id(tensor), tensor.storage_offset(), view)


class Packed:
    """State as a JSON `tree`, and the `tensors` that it names. Tied ones have one name."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.starts: dict[str, tuple[int, ...]] = {}  # of each, in the whole that it is a shard of
        self._names: dict[Hashable, str] = {}
        self.tree = self._pack(state, "")

    def _pack(self, value: Any, path: str) -> Any:
        def inner(item: Any, key: object) -> Any:
            return self._pack(item, f"{path}.{key}" if path else str(key))

        match value:
            case enum.Enum():
                pass  # it would come back as a bare number or string
            case None | bool() | str():
                return value
            case torch.Tensor():
                return self._pack_tensor(value, path)
            case numbers.Integral():
                return int(value)
            case numbers.Real():
                return float(value) if math.isfinite(value) else {"float": str(float(value))}
            case bytes():
                return {"bytes": base64.b64encode(value).decode()}
            case torch.dtype():
                return {"dtype": str(value).removeprefix("torch.")}
            case Mapping():
                return {"dict": [[inner(key, key), inner(value[key], key)] for key in value]}
            case list():
                return [inner(item, index) for index, item in enumerate(value)]
            case tuple() | set() | frozenset() if not hasattr(value, "_fields"):
                tag = next(tag for tag, kind in _COLLECTIONS.items() if isinstance(value, kind))
                return {tag: self._pack(list(value), path)}
        raise TypeError(
            f"a checkpoint cannot hold '{path}', a {type(value).__name__}: "
            "use tensors, numbers, strings, bytes and plain containers"
        )

    def _pack_tensor(self, tensor: torch.Tensor, path: str) -> Any:
        check_storable(tensor, path)
        if tensor.is_sparse:
            entries = torch_private.sparse_indices(tensor), torch_private.sparse_values(tensor)
            parts = [*entries, list(tensor.shape), tensor.is_coalesced()]
            return {"sparse": self._pack(parts, path)}
        name = self._names.get(identity(tensor))
        if name is None:
            name = path
            while name in self.tensors or name == METADATA:
                name += "_"
            self._names[identity(tensor)] = name
            self.tensors[name], self.starts[name] = local(tensor), local_box(tensor).start
        part = self.tensors[name]
        # An optimizer's kernels may expect its state in the layout of the parameter.
        dims = sorted(range(part.dim()), key=lambda dim: -part.stride()[dim])
        order = None if part.is_contiguous() else dims
        if part.shape == tensor.shape:
            return {"tensor": [name, order]}
        return {"shard": [name, order, list(tensor.shape), list(self.starts[name])]}


@dataclass(frozen=True)
class Piece:
    """One tensor of one file, and where it lies in the whole."""

    file: TensorFile
    name: str
    box: Box


@dataclass(frozen=True)
class Stored:
    """Stands for a dense tensor in unpacked state, until it is known where that should go."""

    name: str
    spec: Spec
    order: tuple[int, ...] | None  # the dimensions, from the widest stride down; None if contiguous
    pieces: tuple[Piece, ...]  # none is empty
    differs_by_rank: bool = False  # then these are the first rank's pieces

    def covers(self, box: Box) -> bool:
        return sum((piece.box & box).count for piece in self.pieces) == box.count


@dataclass(frozen=True, eq=False)
class StoredSparse:
    indices: Stored
    values: Stored
    shape: list[int]
    coalesced: bool


def unpack(node: Any, stand_in: Callable[..., Stored]) -> Any:
    """The state behind a `Packed.tree`, with stand-ins for the tensors."""
    if isinstance(node, list):
        return [unpack(item, stand_in) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    match tag:
        case "tensor" | "shard":
            return stand_in(*content)
        case "sparse":
            return StoredSparse(*unpack(content, stand_in))
        case "float":
            return float(content)
        case "bytes":
            return base64.b64decode(content)
        case "dtype" if isinstance(vars(torch).get(content), torch.dtype):
            return vars(torch)[content]
        case "dict":
            return dict(unpack(content, stand_in))
        case _ if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](unpack(content, stand_in))
    raise ValueError(f"it holds a value of the unknown kind '{tag}'")


def stand_ins(value: Any) -> Iterator[Stored]:
    match value:
        case Stored():
            yield value
        case StoredSparse():
            yield from (value.indices, value.values)
        case dict():
            yield from stand_ins(list(value.values()))
        case list() | tuple() | set() | frozenset():
            for item in value:
                yield from stand_ins(item)


def replace_stand_ins(value: Any, tensor_for: Callable[[Stored], torch.Tensor]) -> Any:
    match value:
        case Stored():
            return tensor_for(value)
        case StoredSparse():
            indices, values = tensor_for(value.indices), tensor_for(value.values)
            options: dict[str, Any] = {"is_coalesced": value.coalesced, "check_invariants": True}
            try:
                return torch.sparse_coo_tensor(indices, values, value.shape, **options)
            except RuntimeError as error:
                raise ValueError(f"a sparse tensor is impossible: {error}") from error
        case dict():
            return {key: replace_stand_ins(item, tensor_for) for key, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return type(value)(replace_stand_ins(item, tensor_for) for item in value)
    return value
