"""Starts scripts under `python` and under `ebbtide run`, and watches their memory."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

EXAMPLES = Path(__file__).parents[2] / "examples"


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str
    peak_bytes: int


def python(*arguments, cwd=None, **variables):
    """The peak is the kernel's, over the life of the process."""
    with tempfile.TemporaryDirectory() as folder:
        out, err, peak = (Path(folder, name) for name in ("out", "err", "peak"))
        # A process inherits the peak of the one that starts it, so a small one stands between.
        command = [sys.executable, "-S", "-c", MEASURING, peak, sys.executable, *arguments]
        with out.open("w") as stdout, err.open("w") as stderr:
            options = {"cwd": cwd, "env": os.environ | variables, "timeout": 600}
            subprocess.run(map(str, command), stdout=stdout, stderr=stderr, check=True, **options)
        status, peak_kib = map(int, peak.read_text().split())
        return Outcome(status, out.read_text(), err.read_text(), peak_kib << 10)


MEASURING = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
open(sys.argv[1], "w").write(f"{os.waitstatus_to_exitcode(status)} {usage.ru_maxrss}")
"""

ebbtide_run = functools.partial(python, "-m", "ebbtide", "run")


def succeeded(outcome):
    assert outcome.status == 0, outcome.stderr[-4000:]
    return outcome
