"""Checkpoints that are streamed within the budget and replaced atomically."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch.distributed import ProcessGroup
from tqdm import tqdm

from .._base.errors import StorageError
from .._hooks.parallel import Model
from .._pager import recovery
from . import folder, tensor_file
from .meeting import Meeting, meet
from .model_state import ModelState
from .restore import ModelRestorer, OptimizerRestorer, Restorer, describe_optimizer
from .saved import SavedPart
from .sharing import Share, divide
from .stream import Progress
from .tree import Packed

_QUIET_SECONDS = 1.0
_TIMEOUT = timedelta(minutes=5)


def save(
    path: str | os.PathLike[str],
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    process_group: ProcessGroup | None = None,
    collective: bool = True,
    timeout: timedelta = _TIMEOUT,
) -> None:
    """Write the state of `model`, or of a list of chunks, and of `optimizer` to the folder `path`.

    A checkpoint that is there stays whole until the new one is complete and on the disk.
    Raises StorageError if the disk fails or is full, and TypeError for state that is not data.

    Once torch.distributed is initialised, every rank calls this, and if one fails all raise.

    Args:
        process_group: The ranks that take part; by default all.
        collective: False for a checkpoint of this process alone.
        timeout: How long to wait for a rank that has not come, or gives no sign of life.
    """
    path = Path(path)
    with (
        meet("save", process_group, collective=collective, timeout=timeout) as meeting,
        _storage_errors("save a checkpoint to", path),
        ExitStack() as commit,
    ):
        _check_same_call(meeting, "save", path)
        shares = divide(_packed(model, optimizer), meeting)
        manifest = folder.Manifest(meeting.size)

        def prepare() -> None:
            if meeting.rank == 0:
                commit.enter_context(folder.replacing(path, manifest))

        meeting.gather(prepare)
        for written in meeting.gather(lambda: _write(path, shares)):
            for part, seal, ranks in written:
                manifest.entries.append(folder.Entry(part, tensor_file.Seal(**seal), tuple(ranks)))


def load(
    path: str | os.PathLike[str],
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    process_group: ProcessGroup | None = None,
    collective: bool = True,
    timeout: timedelta = _TIMEOUT,
) -> None:
    """Restore `model` and `optimizer` in place from the folder `path`. The options are `save`'s.

    Before anything is overwritten on any rank, raises StorageError if the checkpoint is missing,
    damaged or too new, and ValueError if it does not fit.
    """
    path = Path(path)
    with (
        meet("load", process_group, collective=collective, timeout=timeout) as meeting,
        _storage_errors("load a checkpoint from", path),
    ):
        _check_same_call(meeting, "load", path)
        recovery.finish_or_abandon_updates()
        state = _settled_state(model, optimizer)
        with folder.locked(path, exclusive=False):
            manifest = folder.read_manifest(path)
            restorers: list[Restorer] = [
                ModelRestorer(SavedPart(path, manifest, "model", meeting), state)
            ]
            if optimizer is not None:
                saved = SavedPart(path, manifest, "optimizer", meeting)
                restorers.append(OptimizerRestorer(saved, optimizer, state))
            if len(set(meeting.gather(lambda: manifest.entries[0].seal.name))) > 1:
                raise StorageError(f"the ranks find different checkpoints in '{path}'")

            files = [file for restorer in restorers for file in restorer.files]
            total_bytes = sum(file.seal.data_bytes for file in files)
            with _progress("Checking", total_bytes) as advance:
                for file in files:
                    file.verify(advance)
            meeting.gather(lambda: None)
            _restore(restorers, state, total_bytes)


def _restore(restorers: list[Restorer], state: ModelState, total_bytes: int) -> None:
    targets = [target for restorer in restorers for target in restorer.targets()]
    overwriting = recovery.overwriting(targets, state.parameters)
    with _progress("Loading", total_bytes) as advance, overwriting:
        for restorer in restorers:
            restorer.restore(advance)


def _check_same_call(meeting: Meeting, action: str, path: Path) -> None:
    calls = meeting.gather(lambda: f"{action}('{os.path.normpath(path.absolute())}')")
    if other := next((call for call in calls if call != calls[0]), None):
        raise ValueError(
            f"one rank calls {calls[0]} and another {other}. Give all ranks one folder, or pass "
            "collective=False for a checkpoint of each"
        )


def _settled_state(model: Model, optimizer: torch.optim.Optimizer | None) -> ModelState:
    """The model's state, with no update pending."""
    recovery.finish_updates()
    state = ModelState(model)
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be an Optimizer or None, not {type(optimizer).__name__}")
    return state


def _packed(model: Model, optimizer: torch.optim.Optimizer | None) -> dict[str, Packed]:
    state = _settled_state(model, optimizer)
    parts = {"model": Packed(state.values)}
    if optimizer is not None:
        description = describe_optimizer(optimizer, state)
        parts["optimizer"] = Packed({**optimizer.state_dict(), "optimizer": description})
    recovery.check_sound(t for packed in parts.values() for t in packed.tensors.values())
    return parts


def _write(path: Path, shares: list[Share]) -> list[tuple[str, dict[str, Any], tuple[int, ...]]]:
    written = []
    total_bytes = sum(tensor.nbytes for share in shares for tensor in share.tensors.values())
    with _progress("Saving", total_bytes) as advance:
        for share in shares:
            file = folder.new_path(path, share.part)
            seal = tensor_file.write(file, share.tensors, share.tree, advance)
            written.append((share.part, asdict(seal), share.ranks))
    folder.sync(path)
    return written


@contextmanager
def _storage_errors(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {action} '{path}': {error.strerror or error}") from error


@contextmanager
def _progress(title: str, total_bytes: int) -> Iterator[Progress]:
    # Even a disabled bar would start tqdm's thread.
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    units: dict[str, Any] = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    with tqdm(desc=title, total=total_bytes, delay=_QUIET_SECONDS, leave=False, **units) as bar:
        yield lambda size_bytes: bar.update(min(size_bytes, total_bytes - bar.n))
