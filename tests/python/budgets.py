"""Sessions with little room above what the test process holds, and measures of that process."""

import contextlib
import ctypes
import gc
import os
from pathlib import Path

import ebbtide
import torch._dynamo  # noqa: F401 - a session imports it, so it must count as held

MIB = 1 << 20
MARGIN = 8 * MIB
#: On two threads. A sweep that fills tensors on disk needs more than `MARGIN`.
DEFAULT_MARGIN_MIB = 32


def status_bytes(key):
    rows = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return next(int(row[1]) << 10 for row in rows if row[0] == f"{key}:")


def held_bytes():
    """The resident size, with garbage gone."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return status_bytes("VmRSS")


def tight_session(room_mib, *, margin_mib=MARGIN // MIB, **options):
    """Run the work once beforehand, so that the library code that it needs is paged in."""
    budget_bytes = held_bytes() + (margin_mib + room_mib) * MIB
    return ebbtide.Session(budget_bytes, margin=margin_mib * MIB, **options)


@contextlib.contextmanager
def within_budget(session):
    """Asserts, by the kernel's own high-water mark, that the block keeps the budget."""
    session.report()  # a hook: it drops what earlier stray access brought in
    Path("/proc/self/clear_refs").write_text("5")
    yield
    assert status_bytes("VmHWM") <= session.report().budget_bytes


def swap_descriptors(folder):
    found = []
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if str(entry.readlink()).startswith(f"{folder}{os.sep}"):
                found.append(entry)
    return found


def is_evicted(tensor):
    """Whether a file backs any of the tensor's memory."""
    start = tensor.data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        fields = line.split()
        low, high = (int(address, 16) for address in fields[0].split("-"))
        if low < start + tensor.nbytes and start < high and fields[4] != "0":
            return True
    return False
