"""DeepSpeed's configuration, in our terms."""

import mmap
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._pager.policy import Policy
from . import json_file
from .translation import Translation, choice, count

_OPTIMIZER = "zero_optimization.offload_optimizer"
_PARAMETERS = "zero_optimization.offload_param"
_SECTIONS = ("zero_optimization", _OPTIMIZER, _PARAMETERS, "aio", "compile")
_POLICIES: dict[str, dict[str, Any]] = {
    "none": {},
    "cpu": {"optimizer_mode": "host"},
    "nvme": {"optimizer_mode": "host", "optimizer_offload": "all"},
}
_DEFAULT_QUEUE_DEPTH = 8
#: MOST_THREADS of the disk queue
_MOST_IO_THREADS = 1024

#: Arguments of Session, each with its value and the key that it came from.
_SessionOptions = dict[str, tuple[Any, str]]


def translate(config: object) -> Translation:
    unread = dict(_settings(_contents(config)))
    devices = {_OPTIMIZER: "none", _PARAMETERS: "none"}
    if unread.get("zero_optimization.stage") != 0:  # which turns ZeRO off, with its offloading
        devices[_OPTIMIZER] = _device(unread, _OPTIMIZER, "zero_optimization.cpu_offload")
        devices[_PARAMETERS] = _device(unread, _PARAMETERS, "zero_optimization.cpu_offload_param")
    if devices[_OPTIMIZER] == "none":
        # Either way the plan moves the state out where forward and backward need its room.
        _switch(unread, "compile.offload_opt_states")

    found = _folders(unread, devices) | _block_size(unread) | _concurrency(unread)
    options = {option: value for option, (value, _) in found.items()}
    origins = {option: key for option, (_, key) in found.items()}
    return Translation(Policy(**_POLICIES[devices[_OPTIMIZER]]), list(unread), options, origins)


def _contents(config: object) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"config must be a JSON file or a dict, not {type(config).__name__}")
    contents = json_file.read(Path(config).expanduser())
    if not isinstance(contents, dict):
        raise ValueError(f"'{config}' must hold one JSON object, not a {type(contents).__name__}")
    return contents


def _settings(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """What is set, by its dotted name. A section in which we read nothing is one setting."""
    for key, value in section.items():
        name = f"{prefix}{key}"
        if value is None or (isinstance(value, str) and value == "auto"):
            continue
        if name not in _SECTIONS or (name == "zero_optimization" and isinstance(value, bool)):
            yield name, value
        elif isinstance(value, Mapping):
            yield from _settings(value, f"{name}.")
        elif value is not False:
            raise ValueError(f"{name} must be an object, in braces; it is {value!r}")


def _device(unread: dict[str, Any], section: str, former_switch: str) -> str:
    key = f"{section}.device"
    if key in unread:
        return choice(key, unread.pop(key), _POLICIES)
    return "cpu" if _switch(unread, former_switch) else "none"


def _switch(unread: dict[str, Any], key: str) -> bool:
    value = unread.pop(key, False)
    if not isinstance(value, bool):
        raise ValueError(f"{key} must be true or false; it is {value!r}")
    return value


def _folders(unread: dict[str, Any], devices: dict[str, str]) -> _SessionOptions:
    keys = [f"{section}.nvme_path" for section in devices if devices[section] == "nvme"]
    folders = {key: _folder(key, unread.pop(key)) for key in keys if key in unread}
    if not folders:
        return {}
    return {"path": (list(dict.fromkeys(folders.values())), " and ".join(folders))}


def _folder(key: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not value:
        raise ValueError(f"{key} must be the name of a folder; it is {value!r}")
    return str(Path(value))


def _block_size(unread: dict[str, Any]) -> _SessionOptions:
    """In whole pages, which 1e6 is not."""
    key = "aio.block_size"
    if key not in unread:
        return {}
    pages = max(count(key, unread.pop(key), least=1) // mmap.PAGESIZE, 1)
    return {"io_block_size": (pages * mmap.PAGESIZE, key)}


def _concurrency(unread: dict[str, Any]) -> _SessionOptions:
    """Each of DeepSpeed's threads keeps a queue of transfers in flight, and each of ours one."""
    depth_key, threads_key = "aio.queue_depth", "aio.intra_op_parallelism"
    if threads_key not in unread:
        threads_key = "aio.thread_count"  # its former name
    given = [key for key in (depth_key, threads_key) if key in unread]
    if not given:
        return {}
    depth = count(depth_key, unread.pop(depth_key, _DEFAULT_QUEUE_DEPTH), least=1)
    in_flight = depth * count(threads_key, unread.pop(threads_key, 1), least=1)
    return {
        "io_depth": (in_flight, given[0]),
        "io_threads": (min(in_flight, _MOST_IO_THREADS), given[-1]),
    }
