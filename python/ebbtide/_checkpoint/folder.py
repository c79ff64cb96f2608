"""A checkpoint's folder. Renaming the manifest is the one step that replaces the checkpoint."""

import fcntl
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from errno import EINVAL
from pathlib import Path
from typing import Any

from .._base.errors import StorageError
from .stream import Stream
from .tensor_file import Seal, is_count, parsing

VERSION = 1
MANIFEST = "manifest.ebbtide.json"
_FORMAT = "ebbtide checkpoint"
_LARGEST_MANIFEST_BYTES = 16 << 20

# Only files of these names are ever deleted, or opened on a manifest's word.
_OUR_NAME = re.compile(
    r"(model|optimizer)\.ebbtide-[0-9a-f]{16}\.safetensors|manifest\.ebbtide-[0-9a-f]{16}\.json"
)


@dataclass(frozen=True)
class Entry:
    """A file of the model or of the optimizer, and the ranks that all held what is in it."""

    part: str
    seal: Seal
    ranks: tuple[int, ...] = (0,)


@dataclass
class Manifest:
    world_size: int = 1
    entries: list[Entry] = field(default_factory=list)


@contextmanager
def locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """Keep other processes from deleting the files that this one writes or reads."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with suppress(OSError):  # network filesystems may be unable to lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        with suppress(OSError):  # closing is not enough if a child was forked meanwhile
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _make(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync(path.parent)


def new_path(folder: Path, part: str, suffix: str = "safetensors") -> Path:
    return folder / f"{part}.ebbtide-{secrets.token_hex(8)}.{suffix}"


@contextmanager
def replacing(folder: Path, manifest: Manifest) -> Iterator[None]:
    """The manifest that the block fills in becomes the checkpoint if the block succeeds."""
    _make(folder)
    with locked(folder, exclusive=True):
        _sweep(folder)  # first, as debris may hold the space that is needed
        found = set(folder.iterdir())
        try:
            yield
            draft = _draft_manifest(folder, manifest)
        except BaseException:
            _delete_ours(set(folder.iterdir()) - found)
            raise
        draft.replace(folder / MANIFEST)
        _sweep(folder)


def _draft_manifest(folder: Path, manifest: Manifest) -> Path:
    files: dict[str, Any] = {}
    fields = {"format": _FORMAT, "version": VERSION, "files": files}
    for entry in manifest.entries:
        if not (folder / entry.seal.name).is_file():
            raise StorageError(
                f"the file that the ranks {list(entry.ranks)} wrote is not in '{folder}': "
                "all ranks must share that folder"
            )
        if manifest.world_size == 1:
            files[entry.part] = asdict(entry.seal)
        else:
            files.setdefault(entry.part, []).append(asdict(entry.seal) | {"ranks": entry.ranks})
            fields["world_size"] = manifest.world_size
    text = json.dumps(fields, indent=2) + "\n"
    if len(text) > _LARGEST_MANIFEST_BYTES:
        raise ValueError(f"one checkpoint cannot list the files of {manifest.world_size} ranks")
    draft = new_path(folder, "manifest", "json")
    with Stream(draft, len(text), lambda _: None, create=True) as stream:
        stream.write_bytes(text.encode())
    sync(folder)
    return draft


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise StorageError(f"there is no checkpoint in '{folder}': it has no {MANIFEST}")
    with parsing(path), path.open("rb") as file:
        manifest = json.loads(file.read(min(path.stat().st_size, _LARGEST_MANIFEST_BYTES)))
        version = manifest["version"]
        if manifest["format"] != _FORMAT or not is_count(version) or version == 0:
            raise ValueError("it is not the manifest of a checkpoint")
        if version > VERSION:
            raise StorageError(
                f"the checkpoint in '{folder}' has format version {version} and needs a newer "
                f"Ebbtide: this one reads up to version {VERSION}"
            )
        files = manifest["files"]
        if "world_size" not in manifest:
            files = {part: [fields | {"ranks": [0]}] for part, fields in files.items()}
        entries = [
            _entry(part, **fields) for part in {"model": 0} | files for fields in files[part]
        ]
        ranks = {rank for entry in entries for rank in entry.ranks}
        if not len(ranks) == manifest.get("world_size", 1) == max(ranks) + 1:
            raise ValueError("its files are not those of its ranks")
        return Manifest(len(ranks), entries)


def _entry(part: str, ranks: list[int], **fields: Any) -> Entry:
    seal = Seal(**fields)
    match = _OUR_NAME.fullmatch(seal.name)
    if not match or match[1] != part:
        raise ValueError(f"'{seal.name}' cannot be the file of the {part}")
    if not (is_count(seal.header_bytes) and is_count(seal.data_bytes)):
        raise ValueError(f"the size of '{seal.name}' is impossible")
    if not all(map(is_count, ranks)):
        raise ValueError(f"{ranks} cannot be the ranks of '{seal.name}'")
    return Entry(part, seal, tuple(ranks))


def _sweep(folder: Path) -> None:
    """Delete our files that the manifest does not name: older ones, and those of failed saves."""
    sync(folder)  # or a loss of power could bring back a manifest whose files are gone
    try:
        entries = read_manifest(folder).entries if (folder / MANIFEST).exists() else []
    except StorageError:
        return  # it may be repaired, or be read by a newer Ebbtide
    _delete_ours(set(folder.iterdir()) - {folder / entry.seal.name for entry in entries})


def _delete_ours(paths: Iterable[Path]) -> None:
    for path in paths:
        if _OUR_NAME.fullmatch(path.name):
            with suppress(OSError):
                path.unlink()


def sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != EINVAL:  # some filesystems have no way to sync a folder
            raise
    finally:
        os.close(descriptor)
