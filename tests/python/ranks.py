"""Runs tests on two gloo ranks, on loopback, under `torchrun`.

    @pytest.mark.parametrize("width", [4, 8])
    @ranks.case
    def test_sum(width, disk_folder):
        total = torch.ones(width)
        dist.all_reduce(total)
        assert total.tolist() == [2] * width

Starting PyTorch three times takes seconds, so one job serves every case until one fails.
"""

import ast
import atexit
import contextlib
import faulthandler
import functools
import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
import types
from multiprocessing import connection
from pathlib import Path

import pytest

WORLD_SIZE = 2
TIMEOUT_S = 150
# A rank that has failed may leave the other in a collective for ever.
GRACE_S = 2


def case(test):
    """Makes a top-level test run on every rank, with the default process group set up.

    Its arguments are pickled, so all ranks get the same `disk_folder`. `monkeypatch` is made anew
    on each rank. It must close its session, and finish every collective that it starts.
    """

    @functools.wraps(test)
    def on_all_ranks(**arguments):
        if "monkeypatch" in arguments:
            arguments["monkeypatch"] = None
        _server.run(test.__code__.co_filename, test.__name__, arguments)

    on_all_ranks.on_this_rank = test
    return on_all_ranks


def launch(source, *arguments, timeout_s=TIMEOUT_S):
    """Runs a script as a job of its own, which may die. Returns its exit status and its output.

    The script sets up its own process group. The test fails if the job does not end by itself.
    """
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "job.py")
        script.write_text(textwrap.dedent(source))
        job = _Job(script, *arguments)
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.process.wait(timeout_s)
        status = job.process.poll()
        output = job.end()
    if status is None:
        pytest.fail(f"the job still ran after {timeout_s} s\n{output}", pytrace=False)
    return status, output


class _Job:
    def __init__(self, script, *arguments):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by end()
        self._read_bytes = 0
        options = ["--nnodes=1", f"--nproc-per-node={WORLD_SIZE}", "--local-addr=127.0.0.1"]
        options += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        settings = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self.process = subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *options, script, *map(str, arguments)],
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def new_output(self):
        descriptor = self._log.fileno()
        data = os.pread(descriptor, os.fstat(descriptor).st_size, self._read_bytes)
        self._read_bytes += len(data)
        return data.decode(errors="replace")

    def end(self):
        """Returns the output that has not been read. `torchrun` ends its own ranks."""
        output = self.new_output()
        self.process.terminate()
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._log.close()
        return output


class _Server:
    """The job that runs the cases, as pytest's process sees it."""

    def __init__(self):
        self._job = None
        self._ranks = {}  # by connection: the rank and its process id

    def run(self, *request):
        try:
            if self._job is None:
                self._start()
            for link in self._ranks:
                link.send(request)
            outcomes = self._collect()
        except BaseException:
            self.stop()
            raise
        failures = [f"rank {rank}: {text}" for rank, kind, text in outcomes if kind == "failed"]
        if failures:
            self.stop()
            pytest.fail("\n".join(failures), pytrace=False)
        print(self._job.new_output(), end="")
        for _, kind, text in outcomes:
            if kind == "skipped":
                pytest.skip(text)

    def stop(self):
        if self._job is not None:
            print(self._job.end(), end="")
        for link in self._ranks:
            link.close()
        self._job, self._ranks = None, {}

    def _start(self):
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            address = f"{folder}/cases"
            listener.bind(address)
            listener.listen()
            self._job = _Job(__file__, address)
            deadline = time.monotonic() + TIMEOUT_S
            while len(self._ranks) < WORLD_SIZE:
                if connection.wait([listener], 0.2):
                    link = connection.Connection(listener.accept()[0].detach())
                    self._ranks[link] = link.recv()
                elif self._job.process.poll() is not None or time.monotonic() > deadline:
                    pytest.fail("the ranks did not start", pytrace=False)

    def _collect(self):
        outcomes, running = [], dict(self._ranks)
        deadline = time.monotonic() + TIMEOUT_S
        while running and (ready := connection.wait(running, deadline - time.monotonic())):
            for link in ready:
                rank, _ = running.pop(link)
                try:
                    kind, text = link.recv()
                except (EOFError, ConnectionError):
                    kind, text = "failed", "died"
                outcomes.append((rank, kind, text))
                if kind == "failed":
                    deadline = min(deadline, time.monotonic() + GRACE_S)
        for rank, process_id in running.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process_id, signal.SIGUSR1)
            time.sleep(0.2)
            outcomes.append((rank, "failed", "did not finish; the output shows where it was"))
        return outcomes


_server = _Server()
atexit.register(_server.stop)


@functools.cache
def _test_module(path):
    """Imports a test file, with assertions that show their values as they do under pytest."""
    from _pytest.assertion.rewrite import rewrite_asserts

    source = Path(path).read_bytes()
    tree = ast.parse(source, path)
    rewrite_asserts(tree, source, path)
    module = sys.modules[Path(path).stem] = types.ModuleType(Path(path).stem)
    module.__file__ = path
    exec(compile(tree, path, "exec"), module.__dict__)
    gc.collect()
    gc.freeze()  # as conftest.py does
    return module


def _run_case(path, name, arguments):
    from ebbtide._pager import paging

    try:
        with pytest.MonkeyPatch.context() as monkeypatch:
            if "monkeypatch" in arguments:
                arguments["monkeypatch"] = monkeypatch
            getattr(_test_module(path), name).on_this_rank(**arguments)
        assert not paging.pager, "the case left its session open"
    except pytest.skip.Exception as skip:
        return "skipped", skip.msg
    except BaseException:
        return "failed", traceback.format_exc()
    return "passed", ""


def _serve(address):
    import torch.distributed as dist

    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    dist.init_process_group("gloo")
    with connection.Client(address) as link, contextlib.suppress(EOFError):
        link.send((dist.get_rank(), os.getpid()))
        while True:
            outcome = _run_case(*link.recv())
            sys.stdout.flush()
            link.send(outcome)


if __name__ == "__main__":
    _serve(sys.argv[1])
