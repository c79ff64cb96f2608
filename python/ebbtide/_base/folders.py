"""Which folders the swap files go in."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

from .errors import StorageError

PathName = str | os.PathLike[str]

# Swap files are private and have no name, so a folder that everyone shares is safe.
_SHARED_FOLDERS = ("/var/tmp", "/tmp")
_TMPFS_MAGIC, _RAMFS_MAGIC = 0x01021994, 0x858458F6


def swap_folders(path: PathName | Sequence[PathName] | None) -> list[str]:
    """The absolute names of the folders that `path` stands for.

    None is the default folder, which is created if need be. A folder that the user names is not:
    a mistyped mount point would fill the wrong disk.
    """
    if path is None:
        return [str(_default_folder())]
    if isinstance(path, str | bytes | bytearray) or not isinstance(path, Sequence):
        return [_absolute(path)]
    if not path:
        raise ValueError("path is an empty list: name at least one folder, or pass None")
    return [_absolute(folder) for folder in path]


def _absolute(folder: object) -> str:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"path must be a folder or a list of folders, not {type(folder).__name__}")
    name = os.fsdecode(folder)
    if not name or "\0" in name:
        raise ValueError(f"{name!r} is not the name of a folder")
    # Unlike Path.expanduser, this leaves an unknown ~user for the error that names the folder.
    return str(Path(os.path.expanduser(name)).absolute())  # noqa: PTH111


def _default_folder() -> Path:
    candidates = [*_cache_folders(), *map(Path, _SHARED_FOLDERS)]
    # One in memory saves nothing, and the session will say so, but it is better than none.
    for folder in sorted(candidates, key=_is_in_memory):
        if _make_writable(folder):
            return folder
    tried = ", ".join(map(str, candidates))
    raise StorageError(f"no default swap folder is writable (tried {tried}): name one with path=")


def _cache_folders() -> list[Path]:
    """The folder under the user's cache, if there is one. XDG says to ignore a relative path."""
    for cache in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):  # noqa: PTH111
        if Path(cache).is_absolute():
            return [Path(cache, "ebbtide")]
    return []


def _make_writable(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK | os.X_OK)


def _is_in_memory(folder: Path) -> bool:
    """Whether `folder`, which need not exist yet, is on tmpfs or ramfs."""
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    return _filesystem_type(nearest) in (_TMPFS_MAGIC, _RAMFS_MAGIC)


def _filesystem_type(path: Path) -> int:
    facts = (ctypes.c_ulong * 32)()  # more than a struct statfs, whose first field is the type
    ctypes.CDLL(None).statfs(os.fsencode(path), facts)
    return int(facts[0])
