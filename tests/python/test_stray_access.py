"""Threads, forks, system calls and sweeps reach evicted tensors that no hook has announced."""

import contextlib
import copy
import ctypes
import io
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import ebbtide
import pytest
import torch
from budgets import MIB, is_evicted, status_bytes, tight_session
from fault_helpers import damage_swap_space
from torch import nn
from training import assert_same_as_resident

WIDTH = 1024
VALUE = 2**-10
MADV_PAGEOUT = 21


def layers(count, kind=nn.Linear):
    """4 MiB each."""
    model = nn.Sequential(*(kind(WIDTH, WIDTH, bias=False) for _ in range(count)))
    for weight in model.parameters():
        nn.init.constant_(weight, VALUE)
    return model


def one_pass(model, step=0):
    loss = model(torch.ones(4, WIDTH)).sin().mean()
    loss.backward()
    return loss


@pytest.fixture(autouse=True, scope="module")
def _libraries_paged_in():
    model = layers(2)
    one_pass(model)
    ebbtide.AdamW(model.parameters()).step()


@contextlib.contextmanager
def evicted_layers(count=10, **options):
    with tight_session(24, **options) as session:
        model = layers(count)
        session.attach(model)
        with torch.no_grad():
            model(torch.ones(4, WIDTH))
        assert is_evicted(model[0].weight)
        yield session, model


def test_a_fork_is_a_snapshot():
    with evicted_layers() as (_, model):
        average = copy.deepcopy(model.state_dict())  # born on disk
        tensors = [*average.values(), *model.state_dict().values()]
        one_pass(model)
        wait, go = os.pipe()
        if (child := os.fork()) == 0:
            os.read(wait, 1)
            os._exit(sum(bool((tensor.numpy() != VALUE).any()) for tensor in tensors))
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        for tensor in average.values():
            tensor.add_(1)
        one_pass(model)
        os.write(go, b"!")
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
        os.close(wait), os.close(go)
    assert all(tensor.eq(1 + VALUE).all() for tensor in average.values())


def read_for_zeros(weight, stop):
    view = weight[::512, :1].expand(2, 100_000)  # a long read of few elements
    while not stop.is_set():
        assert view.min() == VALUE


def save_again_and_again(weight, stop):
    with tempfile.TemporaryFile(buffering=0) as file:
        while not stop.wait(0.001):
            assert os.pwrite(file.fileno(), weight.numpy(), 0) == weight.nbytes


def count_up(weight, stop):
    counts, total = weight.numpy()[::256, 0], 0
    counts[:] = 0
    while not stop.wait(total % 7 / 4000):
        counts += 1
        total += 1
        assert counts.tolist() == [total] * 4


@pytest.mark.parametrize("seconds", [2, pytest.param(30, marks=pytest.mark.thorough)])
def test_other_threads_see_no_zeros_and_lose_no_write(seconds):
    users = [read_for_zeros, read_for_zeros, save_again_and_again, count_up, count_up]
    stop = threading.Event()
    with evicted_layers() as (session, model), ThreadPoolExecutor(len(users)) as threads:
        uses = [threads.submit(use, model[i].weight.data, stop) for i, use in enumerate(users)]
        end = time.monotonic() + seconds
        try:
            while time.monotonic() < end:
                with torch.no_grad():
                    model(torch.ones(1, WIDTH))
        finally:
            stop.set()
        for use in uses:
            use.result()
        assert session.report().parameters.read_bytes > 100 * MIB


@pytest.mark.parametrize("touch", [torch.norm, torch.neg_])
def test_stray_access_does_not_excuse_damage(touch, disk_folder, tmp_path):
    with evicted_layers(path=disk_folder) as (session, model):
        weight = model[0].weight.data
        weight.sum()
        session.report()
        damage_swap_space(disk_folder)
        touch(weight)
        session.report()
        with pytest.raises(ebbtide.StorageError, match="a parameter was damaged"):
            ebbtide.save(tmp_path, model[0])
        with pytest.raises(ebbtide.StorageError, match="damaged"):
            session.close()


def test_a_save_on_another_thread_finds_damage(disk_folder, tmp_path):
    with evicted_layers(path=disk_folder) as (session, model), ThreadPoolExecutor(1) as thread:
        damage_swap_space(disk_folder)
        with pytest.raises(ebbtide.StorageError, match="a parameter was damaged"):
            thread.submit(ebbtide.save, tmp_path, model[0]).result()
        with pytest.raises(ebbtide.StorageError, match="damaged"):
            session.close()


def test_a_weight_that_was_filled_on_disk_has_a_checksum(disk_folder):
    with tight_session(24, path=disk_folder) as session:
        values = [torch.ones(WIDTH, WIDTH) for _ in range(8)]
        session.report()
        layer = nn.Linear(WIDTH, WIDTH, bias=False, device="meta")
        layer.weight = nn.Parameter(values[-1])
        assert is_evicted(layer.weight)
        damage_swap_space(disk_folder)
        with pytest.raises(ebbtide.StorageError, match="a parameter was damaged"):
            layer(torch.ones(WIDTH))
        with pytest.raises(ebbtide.StorageError, match="damaged"):
            session.close()


def test_a_write_that_the_kernel_pages_out_is_no_damage():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a folder in memory
        with evicted_layers(path="/dev/shm") as (_, model), torch.no_grad():
            for weight in model.parameters():
                weight[0, 0] = 5
                where = ctypes.c_void_p(weight.data_ptr()), ctypes.c_size_t(weight.nbytes)
                ctypes.CDLL(None).madvise(*where, MADV_PAGEOUT)
            model(torch.ones(4, WIDTH))
    assert [weight[0, 0] for weight in model.parameters()] == [5] * 10


class Flipped(nn.Linear):
    def forward(self, x):
        self.weight.data.neg_()
        y = super().forward(x)
        self.weight.data.neg_()
        return y


def test_a_forward_may_change_its_weights_and_restore_them():
    assert_same_as_resident(
        lambda: layers(8, Flipped), one_pass, room_mib=48, overlap=True, steps=8
    )


def multiply(weights, file):
    torch._foreach_mul_(weights, 2)


def read_from_file(weights, file):
    for weight in weights:
        file.seek(0)
        assert file.readinto(weight.numpy()) == weight.nbytes


@pytest.mark.parametrize("sweep", [multiply, read_from_file])
def test_a_sweep_that_writes_takes_little_memory(sweep):
    with evicted_layers(40) as (session, model), tempfile.TemporaryFile(buffering=0) as file:
        weights = list(model.state_dict().values())
        file.write(torch.full((WIDTH, WIDTH), 2 * VALUE).numpy())
        session.report()
        before_bytes = status_bytes("RssAnon")
        sweep(weights, file)
        assert status_bytes("RssAnon") < before_bytes + 80 * MIB
        session.report()
        assert status_bytes("RssAnon") < before_bytes + 8 * MIB
    assert all(weight.eq(2 * VALUE).all() for weight in weights)


def test_system_calls_can_write_to_any_tensor_between_passes():
    with tight_session(64) as session, io.FileIO("/dev/zero") as zeros:
        model = layers(10)
        session.attach(model)
        one_pass(model)
        assert session.report().gradients.written_bytes > 0
        for weight in model.parameters():
            for row in (*weight.data[::512], *weight.grad[::512]):
                assert zeros.readinto(row.numpy()) == 4 * WIDTH


@pytest.mark.thorough
def test_a_real_segmentation_fault_is_reported_once_and_kills():
    source = """if True:
        import ctypes, faulthandler, resource, test_stray_access as tests
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with tests.evicted_layers() as (_, model):
            faulthandler.enable()
            def write_to_all(*_):
                for weight in model.parameters():
                    weight.data[0] = 0
            for layer in model:
                layer.register_forward_hook(write_to_all)
            tests.one_pass(model)
            print("so far so good", flush=True)
            ctypes.string_at(0)
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", source],
        env=environment,
        capture_output=True,
        timeout=120,
        check=False,
    )
    assert (done.stdout, done.returncode) == (b"so far so good\n", -signal.SIGSEGV)
    assert done.stderr.count(b"Fatal Python error") == 1
