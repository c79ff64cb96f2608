"""What a run of weeks meets: many steps and tensors, `kill -9`, an account with few rights."""

import contextlib
import gc
import multiprocessing
import os
import random
import resource
import sys
import time
from pathlib import Path

import ebbtide
import pytest
import torch
from budgets import MIB, held_bytes
from checkpoint_helpers import is_same
from fault_helpers import EVERYTHING, Job, descriptor_count

NOBODY = 65534

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(scope="module", autouse=True)
def _lazy_imports_done():
    """A child would repeat them, or no longer have the right to."""
    with ebbtide.Session("100%") as session:
        Job(session, policy=EVERYTHING, overlap=True).train([0, 1])


@contextlib.contextmanager
def forked(work):
    def run():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        work()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


def test_kill_9_leaves_no_swap_file_and_a_whole_checkpoint(disk_folder, tmp_path):
    def train_for_ever():
        job = Job(ebbtide.Session("100%", path=disk_folder), policy=EVERYTHING, overlap=True)
        for step in range(job.load(tmp_path).steps_taken(), sys.maxsize):
            start = time.monotonic()
            job.train([step]).save(tmp_path)
            sender.send(time.monotonic() - start)

    plain, seeded = Job(), random.Random(0)
    plain.save(tmp_path)
    for _ in range(12):
        receiver, sender = multiprocessing.Pipe(duplex=False)
        with receiver, forked(train_for_ever):
            sender.close()
            time.sleep(seeded.random() * min(receiver.recv(), receiver.recv()))
        assert not any(Path(disk_folder).iterdir())
        survivor = Job().load(tmp_path)
        plain.train(range(plain.steps_taken(), survivor.steps_taken()))
        assert is_same(survivor.state(), plain.state())
    plain.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_user_with_no_home_and_fewer_descriptors_than_tensors():
    def train_confined():
        for limit, most in ((resource.RLIMIT_NOFILE, 1024), (resource.RLIMIT_MEMLOCK, 8 * MIB)):
            resource.setrlimit(limit, (min(most, resource.getrlimit(limit)[0]),) * 2)
        os.environ.update(HOME="/nonexistent", XDG_CACHE_HOME="")
        if os.geteuid() == 0:
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
        with ebbtide.Session("100%") as session:
            job = Job(session, depth=360, policy=EVERYTHING).train([0])
            report = session.report()
        assert report.written_bytes > 1024 * job.model[0][0].weight.nbytes
        assert is_same(job.state(), wanted)

    wanted = Job(depth=360).train([0]).state()
    with forked(train_confined) as child:
        child.join()
    assert child.exitcode == 0


@pytest.mark.thorough
def test_nothing_grows_over_2000_steps_of_changing_shapes():
    def gauges():
        return {
            "memory": held_bytes(),
            "objects": len(gc.get_objects()),
            "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
            "descriptors": descriptor_count(),
            "swap space": session.report().swap_bytes,
        }

    def train(steps):
        for step in steps:
            job.differentiate(step, rows=seeded.randrange(90, 400))
            job.optimizer.step()
        for _ in range(10):  # so that both measures follow the same shapes
            job.train([0])
        return gauges()

    seeded = random.Random(0)
    with ebbtide.Session("100%") as session:
        job = Job(session, policy=EVERYTHING, overlap=True)
        early, late = train(range(400)), train(range(400, 2000))
        assert session.report().written_bytes > 2000 * job.model[0][0].weight.nbytes
    # The pool keeps as many idle runs as were ever in transfer at once, which depends on the disk.
    slack = {"memory": 4 * MIB, "objects": 200, "mappings": 80, "descriptors": 0, "swap space": MIB}
    assert {
        name: late[name] - early[name] for name in slack if late[name] > early[name] + slack[name]
    } == {}


def test_ten_times_the_tensors_take_ten_times_the_calls(tmp_path):
    def calls_per_layer(depth):
        counts = {}

        def counted(name, work):
            def count(frame, event, _):
                counts[name] += "ebbtide" in frame.f_globals["__name__"]

            counts[name] = 0
            sys.setprofile(count)
            try:
                return work()
            finally:
                sys.setprofile(None)

        with ebbtide.Session("100%") as session:
            options = {"depth": depth, "policy": EVERYTHING, "overlap": True}
            job = counted("building", lambda: Job(session, **options))
            counted("training", lambda: job.train([0, 1]))
            counted("saving", lambda: job.save(tmp_path))
            counted("loading", lambda: job.load(tmp_path))
        return {name: count / depth for name, count in counts.items()}

    few, many = calls_per_layer(6), calls_per_layer(60)
    assert all(0 < many[name] < 1.05 * few[name] for name in few), (few, many)
