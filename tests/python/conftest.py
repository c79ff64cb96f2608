import gc
import os
import signal
import subprocess
import sys
import tempfile
import textwrap

import pytest
from ebbtide._base import folders
from ebbtide._pager import paging

pytest.register_assert_rewrite("budgets", "training")


@pytest.fixture(autouse=True, scope="session")
def _sigint_raises():
    """A shell's background job starts with SIGINT ignored, and Python leaves it so."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _no_session_left_open():
    yield
    assert not paging.pager


@pytest.fixture(autouse=True, scope="module")
def _fresh_for_each_file():
    # The tests collect garbage often, which need not visit all that the libraries hold.
    gc.collect()
    gc.freeze()


@pytest.fixture
def disk_folder():
    """Unlike `tmp_path`, never on tmpfs."""
    with tempfile.TemporaryDirectory(dir=folders.swap_folders(None)[0]) as folder:
        yield folder


@pytest.fixture
def run_script():
    """Runs Python source in a fresh process that can import what the tests can."""

    def run(source, *arguments):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def pytest_sessionfinish():
    gc.unfreeze()  # or extension modules report leaks at exit
