"""Say what a session would use here, how fast the disk is, and what is wrong with the set-up.

The exit status is 1 if a session could not open. Warnings leave it 0.
"""

import argparse
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from .. import _native
from .._base.errors import Error
from .._base.folders import network_warning, swap_folders
from .._base.sizes import format_size
from .._cpu import allocator
from .._device import vendors

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MAX_MAP_COUNT = Path("/proc/sys/vm/max_map_count")
_OWN_MAPS = Path("/proc/self/maps")

_USUAL_MAP_COUNT = 65530
_LINK_PROBE_BYTES = 64 << 20
_OPENMP_RUNTIME = re.compile(r"/.*/lib(?:gomp|omp|iomp5)(?:-\w+)?\.so[.\d]*$", re.MULTILINE)

# A label and its text. The labels "warning" and "error" are printed last.
Finding = tuple[str, str]


class _Disk(NamedTuple):
    engine: str
    uring_refusal: str
    direct: bool
    in_memory: bool
    free_bytes: int
    write_bytes_per_s: float
    read_bytes_per_s: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--path",
        action="extend",
        nargs="+",
        metavar="FOLDER",
        help="the swap folders to examine (default: the one a session would choose)",
    )


def run(options: argparse.Namespace) -> int:
    findings = [*_kernels(), *_memory(), *_devices(), *_folders(options.path)]
    problems = [finding for finding in findings if finding[0] in ("warning", "error")]
    for label, text in findings:
        if (label, text) not in problems:
            print(f"{label:16} {_printable(text)}")
    print()
    print("\n".join(f"{label}: {_printable(text)}" for label, text in problems) or "All is well.")
    return int(any(label == "error" for label, _ in problems))


def _kernels() -> Iterator[Finding]:
    yield "PyTorch", torch.__version__
    instruction_set, has_openmp = _native.kernel_facts()
    yield "instruction set", instruction_set
    if not has_openmp:
        yield "threads", "1"
        yield _warning(
            "Ebbtide was built without OpenMP, so the optimizer uses one thread. "
            "Reinstall it with a compiler that has OpenMP."
        )
        return
    yield "threads", f"{torch.get_num_threads()}, with OpenMP"
    runtimes = sorted(set(_OPENMP_RUNTIME.findall(_read(_OWN_MAPS))))
    if len(runtimes) > 1:
        yield _warning(
            f"several OpenMP runtimes are loaded ({', '.join(runtimes)}), and their threads "
            "compete for the cores. Build Ebbtide against the one that PyTorch uses."
        )


def _memory() -> Iterator[Finding]:
    failure = allocator.hook_failure()
    yield "allocator hook", "works" if failure is None else "does not work"
    if failure is not None:
        yield _warning(f"the page pool cannot serve PyTorch's tensors: {failure}")
    if not re.search(r"\[(always|madvise)\]", _read(_HUGE_PAGES)):
        yield _warning(
            "transparent huge pages are off, which slows page faults and disk transfers. "
            f"To switch them on, write 'madvise' to {_HUGE_PAGES}."
        )
    map_count = _read(_MAX_MAP_COUNT).strip()
    if map_count.isdigit() and int(map_count) < _USUAL_MAP_COUNT:
        yield _warning(
            f"vm.max_map_count is {map_count}, so a large model may run out of mappings. "
            f"Raise it to at least {_USUAL_MAP_COUNT} with sysctl."
        )


def _devices() -> Iterator[Finding]:
    """A machine with no GPU has nothing wrong with it."""
    vendor = vendors.current()
    try:
        devices = vendor.devices()
    except RuntimeError as error:
        yield f"{vendor.back_end} driver", f"none ({error})"
        yield from _devices_of_others(vendor)
    else:
        yield from _describe_devices(vendor, devices)
        yield from _describe_link(vendor)
    yield "GPU support", "tested on a mock GPU; it has not yet run on a real GPU or NPU"


def _devices_of_others(own: vendors.Vendor) -> Iterator[Finding]:
    for vendor in (vendor for vendor in vendors.ALL if vendor is not own):
        try:
            found = _native.list_devices((vendor.back_end, None))
        except Error:
            continue
        if found:
            yield from _describe_devices(vendor, [vendors.DeviceFacts(*facts) for facts in found])
            yield _warning(f"to use {vendor.hardware}, install {vendor.software}")


def _describe_devices(
    vendor: vendors.Vendor, devices: list[vendors.DeviceFacts]
) -> Iterator[Finding]:
    for *_, version in devices[:1]:
        release = f"for {vendor.back_end} {version // 1000}.{version % 1000 // 10}"
        yield f"{vendor.back_end} driver", release if version else "found"
    for ordinal, (name, memory_bytes, _) in enumerate(devices):
        text = f"{name}, {format_size(memory_bytes)}" if memory_bytes else name
        yield f"  {vendor.device_type}:{ordinal}", text


def _describe_link(vendor: vendors.Vendor) -> Iterator[Finding]:
    try:
        device = vendor.current_device()
        rates = _native.measure_link(vendor.driver, device.index, _LINK_PROBE_BYTES)
    except RuntimeError as error:
        yield _warning(f"device_memory may not work: {error}")
    else:
        down, up = (format_size(int(rate)) for rate in rates)
        yield "  link", f"{down}/s from {device} to pinned memory, {up}/s back"


def _folders(path: list[str] | None) -> Iterator[Finding]:
    for folder in swap_folders(path):
        yield "folder", folder
        try:
            disk = _Disk(*_native.examine_folder(os.fsencode(folder)))
        except Error as error:
            yield "error", str(error)
        else:
            yield from _describe_disk(disk)
            yield from _disk_warnings(folder, disk)


def _describe_disk(disk: _Disk) -> Iterator[Finding]:
    reason = disk.uring_refusal or "io_uring is used only with O_DIRECT"
    yield "  engine", disk.engine if disk.engine == "io_uring" else f"{disk.engine} ({reason})"
    yield "  free", format_size(disk.free_bytes)
    write, read = (format_size(int(r)) for r in (disk.write_bytes_per_s, disk.read_bytes_per_s))
    yield "  speed", f"writes {write}/s, reads {read}/s"


def _disk_warnings(folder: str, disk: _Disk) -> Iterator[Finding]:
    if disk.in_memory:
        yield _warning(
            f"{folder} is in memory (tmpfs or ramfs), so swapping to it saves nothing. "
            "Name a folder on a disk."
        )
    elif remote := network_warning(folder):
        yield _warning(remote)
    elif not disk.direct:
        yield _warning(
            f"{folder} refuses O_DIRECT, so every transfer is copied through the page cache. "
            "A folder on ext4 or XFS costs less processor time."
        )


def _warning(text: str) -> Finding:
    return "warning", text


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _printable(text: str) -> str:
    """A folder's name need not be valid text."""
    return os.fsencode(text).decode(errors="replace")
