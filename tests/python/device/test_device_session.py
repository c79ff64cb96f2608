"""What only a mock device can be made to do: copy early, refuse, and fail."""

import contextlib
import dataclasses
import os
import signal
import time
from unittest import mock

import ebbtide
import gpu_training
import pytest
import rig
import torch
from budgets import held_bytes
from ebbtide import Policy, _native
from ebbtide._device import arithmetic, blocks, memory, vendors
from gpu_cases import push_out_the_weights, state_of, trained
from gpu_training import (
    assert_same,
    assert_same_as_plain,
    assert_same_tensors,
    loss_of,
    on_host,
    one_pass,
    open_session,
    plain,
    small_model,
    train,
    update,
)
from torch import nn

CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_ILLEGAL_ADDRESS = 2, 700


@contextlib.contextmanager
def full_device():
    """Neither the driver nor PyTorch's cache has a block left, even after one is given back."""
    with mock.patch.object(vendors, "allocate", return_value=None):
        yield


@pytest.mark.parametrize("overlap", [False, True])
def test_early_copies_keep_the_bits_and_the_budget(overlap):
    with rig.settings(EARLY=1):
        assert_same_as_plain(share=0.3, overlap=overlap)


def test_the_hosts_update_has_the_bits_of_the_cpus():
    torch.manual_seed(0)
    start, gradients = torch.randn(9000).bfloat16(), torch.randn(3, 9000).bfloat16()
    weights = []
    for device_memory in (None, 1 << 20):
        with open_session(device_memory) as session:
            model = nn.ParameterList([start.clone()])
            optimizer = ebbtide.AdamW(model.parameters(), lr=0.1)
            if session:
                session.attach(model, optimizer, policy=Policy(optimizer_mode="host"))
            for gradient in gradients:
                model[0].grad = gradient.to(model[0].device)
                optimizer.step()
            weights.append(state_of(model, optimizer))
    assert_same_tensors(*weights)


@pytest.mark.parametrize("mode", ["planned", "virtual"])
def test_refused_pinning_warns_once_and_changes_no_bit(mode):
    with (
        rig.settings(FAIL_cuMemHostRegister=CUDA_ERROR_OUT_OF_MEMORY),
        pytest.warns(RuntimeWarning, match="refused to pin") as warned,
    ):
        report = assert_same_as_plain(policy=Policy(optimizer_mode=mode))
    assert len(warned) == 1
    assert "refused to pin" in str(report)


def test_pinned_memory_counts_in_the_hosts_budget(monkeypatch):
    budget_bytes = int(0.3 * plain().peak_bytes)
    monkeypatch.setattr(gpu_training, "MEMORY", held_bytes())
    with pytest.raises(ebbtide.BudgetError, match='Use memory="'):
        train(device_memory=budget_bytes, steps=1)


def test_a_driver_that_fails_in_a_step_is_named():
    with trained() as (_, model, optimizer):
        with (
            rig.settings(FAIL_cuMemcpyHtoDAsync=CUDA_ERROR_ILLEGAL_ADDRESS),
            pytest.raises(ebbtide.Error, match=r"cuMemcpyHtoDAsync.*ILLEGAL_ADDRESS"),
        ):
            update(model, optimizer)
        del model, optimizer


def test_a_full_device_is_an_error_that_loses_nothing():
    with trained() as (_, model, optimizer):
        wanted = on_host(model.state_dict())
        with full_device(), pytest.raises(ebbtide.Error, match="lower device_memory"):
            loss_of(model)
        assert_same_tensors(on_host(model.state_dict()), wanted)
        update(model, optimizer)


@pytest.mark.parametrize("in_session", [False, True])
@pytest.mark.parametrize("trouble", [MemoryError, KeyboardInterrupt])
def test_an_update_that_is_cut_short_is_made_once(monkeypatch, in_session, trouble):
    wanted, calls, real = plain(), [], arithmetic.update
    monkeypatch.setattr(ebbtide._device.update, "_BATCH_BYTES", 32 << 10)

    def troubled(*arguments):
        calls.append(None)
        if len(calls) == 5 and trouble is MemoryError:
            raise MemoryError
        real(*arguments)
        if len(calls) == 5:
            os.kill(os.getpid(), signal.SIGINT)

    def run_update(model, optimizer):
        optimizer.clip_grad_norm_(1.0)
        if not calls:
            with pytest.raises(trouble):
                optimizer.step()
        optimizer.step()
        optimizer.zero_grad()

    monkeypatch.setattr(arithmetic, "update", troubled)
    device_memory = int(0.4 * wanted.peak_bytes) if in_session else None
    assert_same(train(device_memory=device_memory, run_update=run_update), wanted)


def test_ctrl_c_ends_a_long_call_and_the_update_goes_on_from_there(monkeypatch):
    slices, real = [], arithmetic.update

    def slow(*arguments):
        real(*arguments)
        slices.append(None)
        if len(slices) == 2:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.11)  # a call asks ten times a second

    with open_session(4 << 20) as session:
        model = nn.ParameterList([torch.zeros(100_000)])
        optimizer = ebbtide.AdamW(model.parameters(), lr=0.5)
        session.attach(model, optimizer)
        model[0].grad = torch.ones_like(model[0])
        monkeypatch.setattr(arithmetic, "update", slow)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        assert len(slices) == 2
        optimizer.step()
        assert len(slices) > 3
        torch.testing.assert_close(model[0].cpu(), torch.full((100_000,), -0.5))


def test_what_does_not_fit_at_close_stays_usable():
    with trained() as (session, model, optimizer):
        wanted = state_of(model, optimizer)
        push_out_the_weights(model)
        with full_device():
            session.close()
    assert any(type(weight) is not nn.Parameter for weight in model.parameters())
    with open_session(int(0.3 * plain().peak_bytes)) as session:
        session.attach(model, optimizer)
        assert_same_tensors(state_of(model, optimizer), wanted)
        update(model, optimizer)
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


def test_a_view_from_before_the_session_keeps_its_weight_in_place():
    model = small_model().cuda()
    view = model.embedding.weight.detach()
    with open_session(int(0.4 * plain().peak_bytes)) as session:
        optimizer = ebbtide.AdamW(model.parameters())
        session.attach(model, optimizer)
        for _ in range(2):
            one_pass(model)
            update(model, optimizer)
            assert torch.equal(view, model.embedding.weight)


def test_a_weight_whose_storage_is_resized_stops_being_paged():
    with trained() as (_, model, _):
        model.spare = nn.Parameter(torch.ones(64, 64, device="cuda"))
        assert type(model.spare) is not nn.Parameter
        model.spare.untyped_storage().resize_(0)
        one_pass(model)
        assert type(model.spare) is nn.Parameter


def test_another_thread_cannot_take_what_backward_is_unpacking(monkeypatch):
    end_later = blocks.Scheduler.end_later

    def with_another_threads_turn(scheduler, loan):
        end_later(scheduler, loan)
        scheduler.settle()
        scheduler.call(_native.device_make_room, 1 << 40)

    monkeypatch.setattr(blocks.Scheduler, "end_later", with_another_threads_turn)
    assert_same_as_plain(steps=1)


def test_a_forked_child_leaves_the_device_alone():
    with trained() as (_, model, optimizer):
        if (child := os.fork()) == 0:
            try:
                calls = rig.counters()["driver_calls"]
                model.head.weight.sum()
            except RuntimeError as error:
                os._exit("forked" not in str(error) or rig.counters()["driver_calls"] != calls)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        update(model, optimizer)


def test_the_budget_is_a_share_of_the_device_and_no_more():
    with rig.settings(DEVICE_MIB=1000):
        with open_session("80%") as session:
            assert session.report().device.budget_bytes == 800 << 20
        with pytest.raises(ValueError, match="more than the 1000 MiB that the Mock GPU has"):
            open_session("1001MiB")


def test_what_cannot_work_is_refused():
    with trained() as (_, model, _):
        batch = gpu_training.tokens()
        with rig.settings(CAPTURING=1), pytest.raises(ebbtide.Error, match="CUDA graph"):
            model(batch)
    with ebbtide.Session("80%") as session, pytest.raises(ebbtide.Error, match="device_memory"):
        session.attach(model)


def test_the_report_has_the_devices_rows():
    with trained() as (session, _, _):
        text = str(session.report())
    assert text.startswith("Memory   peak ")
    for words in ("Device   peak", "on Mock GPU", "to the host", "RAM peak", "optimizer state"):
        assert words in text


def test_the_report_advises_another_mode():
    with open_session("1GiB") as session:
        report = session.report().device
    assert "favor" not in str(report)
    advised = str(dataclasses.replace(report, favored_optimizer_mode="host"))
    assert 'favor Policy(optimizer_mode="host") over "planned"' in advised


def test_with_no_driver_asking_for_a_device_says_so(monkeypatch):
    monkeypatch.setattr(vendors.NVIDIA, "library", "/nonexistent/libcuda.so.1")
    with pytest.raises(ebbtide.Error, match="needs an NVIDIA GPU: no CUDA driver: /nonexistent"):
        open_session("1GiB")
    with ebbtide.Session("80%") as session:
        assert session.report().device is None
    with pytest.raises(ebbtide.Error, match="no CUDA driver"):
        _native.measure_link(vendors.NVIDIA.driver, 0, 4096)


def test_the_sizes_that_users_get(monkeypatch):
    monkeypatch.setattr(memory, "SMALLEST_BYTES", 512 << 10)
    monkeypatch.setattr(memory, "SEGMENT_BYTES", 0)
    monkeypatch.setattr(gpu_training, "scale", gpu_training.Scale(256, 4, 2, 64))
    report = assert_same_as_plain(share=0.45, steps=2)
    assert report.optimizer_state.to_device_bytes > 0
