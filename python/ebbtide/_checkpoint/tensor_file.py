"""One safetensors file, written and read as a stream."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._base.errors import StorageError
from .stream import Progress, Stream, Target

METADATA = "__metadata__"
_LENGTH_BYTES = 8
_LARGEST_HEADER_BYTES = 100_000_000  # the safetensors package reads no larger one

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Seal:
    """What the manifest knows of a file."""

    name: str
    header_bytes: int
    header_crc32c: int
    data_bytes: int
    data_crc32c: int


@dataclass(frozen=True)
class Spec:
    """What a stored tensor and the one that receives it must share."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Spec":
        return Spec(tuple(tensor.shape), tensor.dtype)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Report whatever goes wrong in taking a file's contents apart as damage to that file."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise StorageError(f"'{path}' is damaged: {cause}") from error


def write(
    path: Path,
    tensors: Mapping[str, torch.Tensor],
    tree: Any,
    progress: Progress,
    metadata: Mapping[str, str] | None = None,
) -> Seal:
    """Store `tensors`, with the JSON value `tree` beside `metadata`."""
    # The format allows no padding, so only this order aligns every element.
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    header = _header(
        {name: tensors[name] for name in names},
        {"format": "pt", **(metadata or {}), "ebbtide": json.dumps(tree)},
    )
    data_bytes = sum(tensor.nbytes for tensor in tensors.values())
    with Stream(path, len(header) + data_bytes, progress, create=True) as stream:
        stream.write_bytes(header)
        header_crc32c = stream.take_crc32c()
        for name in names:
            stream.write(tensors[name])
        return Seal(path.name, len(header), header_crc32c, data_bytes, stream.take_crc32c())


def _header(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> bytes:
    fields: dict[str, Any] = {METADATA: metadata}
    offset = 0
    for name, tensor in tensors.items():
        fields[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER_BYTES:
        raise ValueError("cannot save over 100 MB of state outside tensors: put it in tensors")
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


class TensorFile:
    """A stored file whose header has been checked."""

    def __init__(self, folder: Path, seal: Seal) -> None:
        self.path = folder / seal.name
        self.seal = seal
        with parsing(self.path):
            fields = json.loads(self._read_header()[_LENGTH_BYTES:])
            self.tree: Any = json.loads(fields.pop(METADATA)["ebbtide"])
            self.specs = _specs(fields, seal.data_bytes)

    def verify(self, progress: Progress) -> None:
        with self._data(progress, "is damaged: its data does not match the checksum") as stream:
            stream.skip(self.seal.data_bytes)

    def read(self, targets: Mapping[str, Sequence[Target]], progress: Progress) -> None:
        """Fill the targets of each stored tensor."""
        with self._data(progress, "changed while it was loaded: load a sound copy") as stream:
            for name, spec in self.specs.items():
                stream.read(spec.shape, spec.dtype, targets.get(name, ()))

    def _open(self, progress: Progress) -> Stream:
        size_bytes = self.seal.header_bytes + self.seal.data_bytes
        return Stream(self.path, size_bytes, progress, create=False)

    def _read_header(self) -> bytes:
        if self.seal.header_bytes > _LENGTH_BYTES + _LARGEST_HEADER_BYTES:
            raise ValueError(f"a header of {self.seal.header_bytes} bytes is too large")
        with self._open(lambda _: None) as stream:
            header = stream.read_bytes(self.seal.header_bytes)
            if stream.take_crc32c() != self.seal.header_crc32c:
                raise ValueError("its header does not match the checksum")
            return header

    @contextmanager
    def _data(self, progress: Progress, complaint: str) -> Iterator[Stream]:
        with self._open(progress) as stream:
            stream.skip(self.seal.header_bytes)
            stream.take_crc32c()
            yield stream
            if stream.take_crc32c() != self.seal.data_crc32c:
                raise StorageError(f"'{self.path}' {complaint}")


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**62


def _specs(fields: Mapping[str, Any], data_bytes: int) -> dict[str, Spec]:
    """The tensors in file order. As they fill the file exactly, none can be absurdly large."""
    specs = {}
    offset = 0
    for name, field in fields.items():
        spec = specs[name] = Spec(tuple(field["shape"]), DTYPES[field["dtype"]])
        if not all(map(is_count, spec.shape)) or not is_count(math.prod(filter(None, spec.shape))):
            raise ValueError(f"'{name}' has the impossible shape {list(spec.shape)}")
        end = offset + math.prod(spec.shape) * spec.dtype.itemsize
        if field["data_offsets"] != [offset, end]:
            raise ValueError(f"the place of '{name}' does not fit {spec}")
        offset = end
    if offset != data_bytes:
        raise ValueError(f"its tensors take {offset} bytes, not {data_bytes}")
    return specs
