"""Moves tensors to and from a file in slices, so that neither has to fit in memory."""

import ctypes
import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path

import torch

from .. import _native
from .._pager import paging
from .shards import Box

SLICE_BYTES = 8 << 20

Progress = Callable[[int], object]
#: A tensor, and the box of a stored one that it receives.
Target = tuple[torch.Tensor, Box]


class _Sink(ABC):
    """Takes the bytes of tensors in row-major order."""

    def write(self, tensor: torch.Tensor) -> None:
        whole = tensor.detach()
        for part in (box.of(whole) for box in _boxes(Box.whole(whole.shape), whole.itemsize)):
            if _is_laid_out_as_stored(part):
                with paging.resident(part):
                    self._move(part.data_ptr(), part.nbytes)
                continue
            staged = self._staged(part.shape, part.dtype)
            for piece, staged_piece in _compact_pieces(part, staged):
                with _held(piece):
                    staged_piece.copy_(piece)
            self._move(staged.data_ptr(), staged.nbytes)

    @cached_property
    def _staging(self) -> torch.Tensor:
        """Not from the pool, where it could be born on disk, and so be missing from the count."""
        _native.vacate(SLICE_BYTES)
        return torch.frombuffer(bytearray(SLICE_BYTES), dtype=torch.uint8)

    def _staged(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self._staging[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    @abstractmethod
    def _move(self, address: int, size_bytes: int) -> None: ...


class Digest(_Sink):
    """Tells whether two ranks hold the same bytes. A CRC is too short to stake weights on."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._hash = hashlib.sha256()
        self.write(tensor)
        self.text = self._hash.hexdigest()

    def _move(self, address: int, size_bytes: int) -> None:
        self._hash.update((ctypes.c_char * size_bytes).from_address(address))


class Stream(_Sink):
    """One pass over a file of a known size. A new file is durable once the `with` block ends."""

    def __init__(self, path: Path, size_bytes: int, progress: Progress, *, create: bool) -> None:
        self._handle = _native.stream_start(os.fsencode(path), size_bytes, create)
        self._writing = create
        self._progress = progress

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        _native.stream_close(self._handle, self._writing and failure is None)

    def take_crc32c(self) -> int:
        """The checksum of what has passed since the previous call."""
        return _native.stream_take_crc32c(self._handle)

    def write_bytes(self, data: bytes) -> None:
        buffer = ctypes.create_string_buffer(data, len(data))
        self._move(ctypes.addressof(buffer), len(data))

    def read_bytes(self, size_bytes: int) -> bytes:
        buffer = ctypes.create_string_buffer(size_bytes)
        self._move(ctypes.addressof(buffer), size_bytes)
        return buffer.raw

    def skip(self, size_bytes: int) -> None:
        """Read only for the checksum."""
        for done in range(0, size_bytes, SLICE_BYTES):
            self._move(self._staging.data_ptr(), min(SLICE_BYTES, size_bytes - done))

    def read(self, shape: tuple[int, ...], dtype: torch.dtype, targets: Sequence[Target]) -> None:
        """Read the next tensor, of which each target takes its box."""
        for present in _boxes(Box.whole(shape), dtype.itemsize):
            parts = [
                (common.within(box).of(target), common.within(present))
                for target, box in targets
                if (common := box & present).count
            ]
            only = parts[0][0] if len(parts) == 1 else None
            if only is not None and only.shape == present.shape and _is_laid_out_as_stored(only):
                with paging.resident(only, write=True):
                    self._move(only.data_ptr(), only.nbytes)
                continue
            staged = self._staged(present.shape, dtype)
            self._move(staged.data_ptr(), staged.nbytes)
            for part, box in parts:
                _scatter(box.of(staged), part)

    def _move(self, address: int, size_bytes: int) -> None:
        _native.stream_move(self._handle, address, size_bytes, self._writing)
        self._progress(size_bytes)


def copy_in_slices(target: torch.Tensor, source: torch.Tensor) -> None:
    """`target.copy_(source)`, of which neither has to fit in memory."""
    for source_part, target_part in _compact_pieces(source, target) if source.numel() else ():
        with _held(source_part):
            _scatter(source_part, target_part)


def _held(tensor: torch.Tensor, *, write: bool = False) -> AbstractContextManager[None]:
    """`copy_` reaches a device's tensor wherever it is, and holding would fetch all of it."""
    return paging.resident(tensor, write=write) if tensor.is_cpu else nullcontext()


def _is_laid_out_as_stored(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _boxes(box: Box, element_bytes: int) -> Iterator[Box]:
    """Parts of at most SLICE_BYTES, in row-major order."""
    if box.count * element_bytes > SLICE_BYTES:
        dim = next(dim for dim, length in enumerate(box.shape) if length > 1)
        length = box.shape[dim]
        rows = max(SLICE_BYTES // (box.count // length * element_bytes), 1)
        start, shape = list(box.start), list(box.shape)
        for done in range(0, length, rows):
            start[dim], shape[dim] = box.start[dim] + done, min(rows, length - done)
            yield from _boxes(Box(tuple(start), tuple(shape)), element_bytes)
    elif box.count:
        yield box


def _compact_pieces(
    part: torch.Tensor, staged: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Cut both alike until each piece of `part` lies within SLICE_BYTES of its storage.

    One row of a transposed matrix spans all of it, which may be more than the budget.
    """
    reaches = [(size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True)]
    if (sum(reaches) + 1) * part.itemsize <= SLICE_BYTES:
        yield part, staged
        return
    widest = reaches.index(max(reaches))
    for half, staged_half in zip(part.chunk(2, widest), staged.chunk(2, widest), strict=True):
        yield from _compact_pieces(half, staged_half)


def _scatter(staged: torch.Tensor, part: torch.Tensor) -> None:
    for dim, stride in enumerate(part.stride()):
        if stride == 0:  # expanded: copy_ refuses to write one element many times
            part, staged = part.narrow(dim, 0, 1), staged.narrow(dim, 0, 1)
    for piece, staged_piece in _compact_pieces(part, staged):
        with _held(piece, write=True):
            piece.copy_(staged_piece)
