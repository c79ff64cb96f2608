"""Steps that move only the optimizer's state run without hooks, and the plan recomputes for it."""

import ebbtide
import gpu_training
import pytest
import rig
import torch
from ebbtide import Policy
from ebbtide._base import torch_private
from ebbtide._hooks.recompute import planned
from ebbtide._pager import paging
from gpu_training import VOCABULARY, accumulated, assert_same, device, llama, one_pass, train


def counting(lengths):
    """A pass whose length follows the list, and then starts over for the next run."""
    calls = []

    def run_pass(model):
        calls.append(lengths[len(calls) % len(lengths)])
        batch = torch.randint(VOCABULARY, (2, calls[-1]), device=device())
        loss = model(batch, labels=batch).loss if hasattr(model, "config") else model(batch)
        loss.backward()
        return loss

    return run_pass


@pytest.mark.parametrize(
    "options", [{}, {"overlap": True}, {"in_backward": True}, {"make_optimizer": torch.optim.AdamW}]
)
def test_a_step_that_moves_nothing_has_no_saving_hooks_and_the_same_bits(options):
    seen = []

    def make_model():
        model = gpu_training.small_model()
        model.head.register_forward_hook(
            lambda *_: seen.append(torch_private.top_saving_hooks(True) is not None)
        )
        return model

    wanted = train(make_model, steps=5, run_update=unclipped, **options)
    got = train(make_model, device_memory="1GiB", steps=5, run_update=unclipped, **options)
    assert_same(got, wanted)
    assert seen[5:7] == [True, True]
    assert seen[8:] == [False, False]
    assert got.report.resting_steps >= 2
    assert got.report.steps == 5


def unclipped(model, optimizer):
    optimizer.step()
    optimizer.zero_grad()


def tightly(run_pass=one_pass, *, steps=5, **options):
    """In about the plain peak, of which the margin takes a fifth. Gives the last two reports."""
    reports = []

    def update(model, optimizer):
        unclipped(model, optimizer)
        reports.append(paging.pager and paging.pager.memory.report().device)

    wanted = train(run_pass=run_pass, run_update=update, steps=steps, **options)
    budget_bytes = int(1.1 * wanted.peak_bytes)
    with rig.settings(LINK_GBPS=5000):
        got = train(
            run_pass=run_pass, run_update=update, steps=steps, device_memory=budget_bytes, **options
        )
    assert_same(got, wanted)
    assert (got.peak_bytes <= budget_bytes, got.report.overshoots) == (True, 0)
    return reports[-2:]


@pytest.mark.parametrize(
    ("run_pass", "options"),
    [
        (one_pass, {}),
        (accumulated, {}),
        (one_pass, {"in_backward": True}),
        pytest.param(one_pass, {"overlap": True}, marks=pytest.mark.thorough),
    ],
)
def test_a_step_rests_where_only_the_state_has_to_move(run_pass, options):
    before, after = tightly(run_pass, **options)
    assert after.resting_steps == before.resting_steps + 1
    assert after.optimizer_state.to_host_bytes > before.optimizer_state.to_host_bytes
    assert after.activations.to_host_bytes == before.activations.to_host_bytes
    assert after.missed_bytes == before.missed_bytes or options


def test_a_tight_rest_keeps_the_budget_in_a_backward_pass_that_is_not_on_record():
    def run_pass(model):
        calls.append(len(calls) % 5)
        loss = gpu_training.loss_of(model)
        if calls[-1] == 4:
            loss.backward(retain_graph=True)
        loss.backward()
        return loss

    calls = []
    assert tightly(run_pass)[0].resting_steps > 0


def test_a_longer_batch_ends_a_tight_rest_in_time():
    run_pass = counting([32, 32, 32, 32, 64, 32])
    wanted = train(run_pass=run_pass, steps=6)
    budget_bytes = int(1.1 * gpu_training.plain().peak_bytes)
    with rig.settings(LINK_GBPS=5000):
        got = train(run_pass=run_pass, device_memory=budget_bytes, steps=6)
    assert_same(got, wanted)
    assert 0 < got.report.resting_steps <= 2
    assert got.peak_bytes <= budget_bytes


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_longer_batch_wakes_the_session_in_time(checkpointing):
    def make_model():
        model = llama()
        if checkpointing:
            model.gradient_checkpointing_enable()
        return model

    run_pass = counting([8, 8, 8, 8, 96, 8])
    wanted = train(make_model, run_pass, steps=6)
    budget_bytes = int((0.9 if checkpointing else 0.6) * wanted.peak_bytes)
    got = train(make_model, run_pass, device_memory=budget_bytes, steps=6)
    assert_same(got, wanted)
    assert 0 < got.report.resting_steps <= 2
    assert got.report.to_host_bytes > 0
    assert got.peak_bytes <= budget_bytes


def test_what_comes_between_the_passes_of_a_resting_step():
    def run_pass(model):
        loss = gpu_training.loss_of(model)
        calls.append(model.state_dict()["head.weight"])
        if len(calls) % 6 == 4:
            with torch.no_grad():
                reference = gpu_training.loss_of(model)
            loss = loss + reference
        model.head.weight.data.mul_(0.5)
        loss.backward()
        return loss

    calls = []
    wanted = train(run_pass=run_pass, steps=6)
    got = train(run_pass=run_pass, steps=6, device_memory="1GiB")
    assert_same(got, wanted)
    assert 0 < got.report.resting_steps < 4


def test_closing_in_the_middle_of_a_resting_step():
    with gpu_training.open_session("1GiB") as session:
        model = gpu_training.small_model()
        optimizer = ebbtide.AdamW(model.parameters())
        session.attach(model, optimizer)
        for _ in range(4):
            one_pass(model)
            optimizer.step()
        assert session.report().device.resting_steps > 0
        loss = gpu_training.loss_of(model)
    loss.backward()
    optimizer.step()
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}


def llama_in_bf16():
    return llama().bfloat16()


def test_operators_are_recomputed_with_the_same_bits(monkeypatch):
    monkeypatch.setattr(planned, "_time_ns", lambda work, _: work() is None)
    report = gpu_training.assert_same_as_plain(llama_in_bf16, share=0.75, steps=4)
    assert report.recomputed_bytes > 0


def test_only_auto_reruns_layers_and_also_where_their_weights_move(monkeypatch):
    def reruns(policy, link_gbps=0.005):
        counts = []
        monkeypatch.setattr(planned, "recipe_for", lambda _: None)
        monkeypatch.setattr(
            "ebbtide._pager.paging.note_recomputed", lambda size: counts.append(size)
        )
        with rig.settings(LINK_GBPS=link_gbps):
            report = gpu_training.assert_same_as_plain(llama, share=0.45, policy=policy, steps=2)
        assert report.parameters.to_device_bytes > 0
        return len(counts)

    assert reruns(None) == 0
    assert reruns(Policy(recompute_layers="all")) == 2 * gpu_training.scale.depth
    # The planner goes by measured times, so moving must lose even on a busy machine.
    assert reruns(Policy(recompute_layers="auto"), link_gbps=0.0005) > 0
