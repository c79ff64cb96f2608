"""Imitates a slower disk for a process that is about to start. See slow_disk.c."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

COMPILER = "cc"


@contextlib.contextmanager
def environment(bytes_per_second: float) -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "slow_disk.so"), Path(__file__).with_suffix(".c")
        flags = ["-O2", "-shared", "-fPIC", "-D_GNU_SOURCE", f"-DBYTES_PER_S={bytes_per_second:e}"]
        subprocess.run([COMPILER, *flags, "-o", library, source], check=True)
        yield {"LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()}
