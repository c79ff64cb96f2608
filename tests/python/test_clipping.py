"""After optimizer.clip_grad_norm_, gradients are clipped, even if not multiplied yet."""

import contextlib
import copy
import os

import ebbtide
import pytest
import torch
from budgets import MIB, tight_session
from checkpoint_helpers import is_same
from torch import nn
from training import heavy_model, light_pass, train


def differentiate(model):
    model(torch.randn(8, 128, dtype=model.weight.dtype)).sum().backward()


def in_a_child(model, _):
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writing, model.weight.grad.view(torch.uint8).numpy()[0].tobytes())
        os._exit(0)
    os.waitpid(child, 0)
    with os.fdopen(reading, "rb") as first_row, os.fdopen(writing):
        return first_row.read(128)


def skip(zeroing):
    def change(model, optimizer):
        (model if zeroing == "model" else optimizer).zero_grad(set_to_none=False)
        differentiate(model)

    return change


CHANGES = {
    "nothing": lambda model, _: None,
    "read": lambda model, _: model.weight.grad.clone(),
    "stock norm": lambda model, _: nn.utils.get_total_norm([p.grad for p in model.parameters()]),
    "clip again": lambda _, optimizer: optimizer.clip_grad_norm_(0.5),
    "noise": lambda model, _: model.weight.grad.add_(torch.randn(128, 128)).sum(),
    "replace": lambda model, _: setattr(model.weight, "grad", model.weight.grad / 2),
    "drop": lambda model, _: setattr(model.weight, "grad", torch.ones_like(model.weight)),
    "clamp": lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.005),
    "accumulate": lambda model, _: differentiate(model),
    "skip": skip("model"),
    "skip by the optimizer": skip("optimizer"),
    "another optimizer": lambda model, _: torch.optim.SGD(model.parameters(), 1.0).step(),
    "a fused one": lambda model, _: torch.optim.SGD(model.parameters(), 1.0, fused=True).step(),
    "two steps": lambda _, optimizer: optimizer.step(),
    "cast": lambda model, _: model.double().float() and None,
    "fork": in_a_child,
}


def clipped_step(change, *, stock=False, session=None, dtype=torch.float32, overlap=False):
    with session or contextlib.nullcontext():
        torch.manual_seed(0)
        model = nn.Linear(128, 128, dtype=dtype)
        optimizer = ebbtide.AdamW(model.parameters(), overlap=overlap)
        if session:
            session.attach(model, optimizer)
        differentiate(model)
        if stock:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        else:
            optimizer.clip_grad_norm_(1.0)
        seen = CHANGES[change](model, optimizer)
        optimizer.step()
        gradients = [p.grad for p in model.parameters()]
        return copy.deepcopy([gradients, optimizer.state_dict()["state"], model.state_dict()]), seen


@pytest.mark.parametrize("change", CHANGES)
def test_what_is_done_to_clipped_gradients_counts_as_in_pytorch(change):
    torch.testing.assert_close(clipped_step(change)[0], clipped_step(change, stock=True)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", CHANGES)
def test_a_factor_that_is_carried_gives_the_same_bits(change, dtype):
    wanted = clipped_step(change, dtype=dtype)
    for overlap in (False, True):
        got = clipped_step(change, session=ebbtide.Session("100%"), dtype=dtype, overlap=overlap)
        assert is_same(got, wanted)


def test_a_gradient_with_a_view_is_clipped_at_once():
    with ebbtide.Session("100%") as session:
        model = nn.Linear(128, 128, bias=False)
        optimizer = ebbtide.AdamW(model.parameters())
        session.attach(model, optimizer)
        differentiate(model)
        array = model.weight.grad.numpy()
        optimizer.clip_grad_norm_(1.0)
        assert (array**2).sum() == pytest.approx(1)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="no tensor can be guarded")
def test_gradients_on_disk_are_not_read_to_be_clipped_and_go_when_they_are_dropped():
    train(heavy_model, light_pass, steps=1)
    with tight_session(32) as session:
        model = heavy_model()
        optimizer = ebbtide.AdamW(model.parameters())
        session.attach(model, optimizer)
        light_pass(model, 0)
        before = session.report().gradients
        assert optimizer.clip_grad_norm_(1e-3) > 1e-3
        after = session.report().gradients
        assert before.disk_bytes > 30 * MIB
        assert (after.read_bytes, after.written_bytes) == (before.read_bytes, before.written_bytes)
        assert model.layers[-1].mlp.up.weight.grad.norm() < 1e-3
        model.zero_grad()
        assert session.report().gradients.disk_bytes == 0


def test_zero_grad_takes_a_leaf_that_is_a_view_and_requires_a_gradient():
    weight, buffer = nn.Parameter(torch.ones(4)), torch.ones(8)
    weight.grad = buffer[:4].requires_grad_()
    with ebbtide.Session("64GiB"):
        ebbtide.AdamW([weight]).zero_grad(set_to_none=False)
    assert not weight.grad.requires_grad
    assert buffer.tolist() == [0] * 4 + [1] * 4
