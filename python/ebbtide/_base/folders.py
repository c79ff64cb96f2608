"""Which folders the swap files go in."""

import enum
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from .. import _native
from .errors import StorageError

PathName = str | os.PathLike[str]

# Swap files are private and have no name, so a folder that everyone shares is safe.
_SHARED_FOLDERS = ("/var/tmp", "/tmp")


class _Medium(enum.IntEnum):
    """`ebb_medium`: from the best place for swap space to the worst."""

    DISK = 0
    RELAYED = 1
    NETWORK = 2
    MEMORY = 3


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


def network_warning(folder: str) -> str | None:
    if _medium(Path(folder)) is not _Medium.NETWORK:
        return None
    return (
        f"{folder} is on a network filesystem, so every transfer crosses the network. "
        "Name a folder on a local disk."
    )


def warn_of_network_folders(folders: list[str], *, stacklevel: int) -> None:
    for message in filter(None, map(network_warning, folders)):
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel + 1)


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
    # The session warns of one on the network or in memory, but that is better than none.
    for folder in sorted(candidates, key=_medium):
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


def _medium(folder: Path) -> _Medium:
    """`folder` is absolute, and need not exist yet."""
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    return _Medium(_native.folder_medium(os.fsencode(nearest)))
