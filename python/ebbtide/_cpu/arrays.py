"""Finds the program's NumPy arrays, since PyTorch cannot tell whose memory a tensor borrows."""

import functools
import gc
import inspect
import sys
import traceback
from collections.abc import Iterator

import torch

_UNTRACKED = (dict, tuple)
# So that the search takes little memory.
_BATCH = 4096


class LiveArrays:
    """Searches the whole process, once, at the first question."""

    def overlap(self, storage: torch.UntypedStorage) -> bool:
        start = storage.data_ptr()
        return any(low < start + storage.nbytes() and start < high for low, high in self._bounds)

    @functools.cached_property
    def _bounds(self) -> list[tuple[int, int]]:
        numpy = sys.modules.get("numpy")
        if numpy is None:
            return []
        byte_bounds = getattr(numpy.lib, "array_utils", numpy).byte_bounds
        return [byte_bounds(array) for array in _instances(numpy.ndarray)]


def _instances(kind: type) -> Iterator[object]:
    containers = gc.get_objects()
    containers.append(_variables())
    while containers:
        found = gc.get_referents(*containers[-_BATCH:])
        del containers[-_BATCH:]
        yield from (item for item in found if issubclass(type(item), kind))
        # The collector lists no container that holds only arrays and numbers.
        containers += [
            item for item in found if type(item) in _UNTRACKED and not gc.is_tracked(item)
        ]


def _variables() -> list[object]:
    """Of the functions that are running, which the collector does not look into."""
    values: list[object] = []
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            variables = frame.f_locals
            values += [*variables.values(), *frame.f_globals.values()]
            if type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                variables.clear()  # a copy, which the frame would keep, and with it every value
    return values
