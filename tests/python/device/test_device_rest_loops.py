"""Loops that are regular enough to rest, and now and then do something else."""

import contextlib
import random

import ebbtide
import gpu_training
import pytest
import rig
import torch
from gpu_training import accumulated, assert_same, loss_of, one_pass, open_session, train
from training import update

STEPS = 10


def evaluated_first(model):
    with torch.no_grad():
        reference = loss_of(model)
    return one_pass(model) + reference


def evaluated_before_backward(model):
    loss = loss_of(model)
    with torch.no_grad():
        reference = loss_of(model)
    loss.backward()
    return loss + reference


def discarded(model):
    one_pass(model)
    model.zero_grad()
    return one_pass(model)


def failed_once(model):
    def fail(*_):
        raise KeyError

    with model.head.register_forward_hook(fail), contextlib.suppress(KeyError):
        loss_of(model)
    return one_pass(model)


def reloaded(model, optimizer):
    optimizer.load_state_dict(optimizer.state_dict())
    update(model, optimizer)


def state_changed(model, optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].mul_(0.5)
    update(model, optimizer)


def zeros_kept(model, optimizer):
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


PASSES = [evaluated_first, evaluated_before_backward, accumulated, discarded, failed_once]
UPDATES = [reloaded, state_changed, zeros_kept]


def run(seed, device_memory=None):
    dice = random.Random(seed)
    overlap, passes, updates = dice.random() < 0.3, [one_pass] * STEPS, [update] * STEPS
    for step in (4, 8):
        passes[step] = dice.choice([one_pass, *PASSES])
        updates[step] = dice.choice([update, *UPDATES])
    return train(
        run_pass=lambda model: passes.pop(0)(model),
        run_update=lambda *job: updates.pop(0)(*job),
        steps=STEPS,
        overlap=overlap,
        device_memory=device_memory,
    )


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=[] if s < 3 else pytest.mark.thorough) for s in range(40)]
)
def test_a_tight_rest_changes_no_bit_and_keeps_the_budget(seed):
    budget_bytes = int(1.1 * gpu_training.plain().peak_bytes)
    with rig.settings(LINK_GBPS=5000):
        got = run(seed, budget_bytes)
    assert_same(got, run(seed))
    assert got.peak_bytes <= budget_bytes
    assert got.report.resting_steps > 0


def test_closing_in_the_middle_of_a_tight_rest_brings_the_state_back():
    wanted = train(steps=5)
    budget_bytes = int(1.1 * wanted.peak_bytes)
    with rig.settings(LINK_GBPS=5000), open_session(budget_bytes) as session:
        torch.manual_seed(0)
        model = gpu_training.small_model()
        optimizer = ebbtide.AdamW(model.parameters(), lr=1e-3)
        session.attach(model, optimizer)
        for _ in range(4):
            one_pass(model)
            update(model, optimizer)
        loss = loss_of(model)
        assert session.report().device.resting_steps > 0
    loss.backward()
    update(model, optimizer)
    gpu_training.assert_same_tensors(gpu_training.on_host(model.state_dict()), wanted.weights)
