"""What the plan recomputes by itself, and with `recompute_layers="auto"`."""

import json

import ebbtide
import pytest
import torch
import torch.nn.functional as F
import training
from budgets import MIB, tight_session
from ebbtide import Policy
from ebbtide._hooks.recompute import planned
from torch import nn
from training import assert_same_as_resident, train

WIDTH, ROWS, ROOM_MIB = 64, 1024, 16


class Gated(nn.Module):
    """As a layer of Llama's, with a place to meddle."""

    def __init__(self, meddle):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))
        self.gate, self.up = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)
        self.meddle, self.runs = meddle, 0

    def forward(self, x):
        self.runs += 1
        wide = x.float()
        normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        normed = self.scale * normed
        gate = self.gate(normed)
        active = F.silu(gate)
        self.meddle(self, "before", gate, active)
        result = self.down(active * self.up(normed))
        self.meddle(self, "after", gate, active)
        return x + result


def model_of(meddle=lambda *_: None, dtype=torch.float32):
    return lambda: nn.Sequential(*(Gated(meddle) for _ in range(8))).to(dtype)


def one_pass(model, step, between=lambda: None, **options):
    dtype = next(model.parameters()).dtype
    loss = model(torch.randn(ROWS, WIDTH, dtype=dtype)).float().square().mean()
    between()
    loss.backward(**options)
    return loss


@pytest.fixture(autouse=True)
def operators_take_no_time(monkeypatch):
    """So that the choice does not depend on this machine's pace."""
    monkeypatch.setattr(planned, "_time_ns", lambda work, _: work() is None)


def paged(make_model=None, run_pass=one_pass, room_mib=ROOM_MIB, **options):
    run = assert_same_as_resident(make_model or model_of(), run_pass, room_mib=room_mib, **options)
    return run.report


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropped_tensors_are_made_again_and_less_is_written(dtype, monkeypatch):
    room_mib = ROOM_MIB * dtype.itemsize // 4
    report = paged(model_of(dtype=dtype), room_mib=room_mib)
    assert report.recomputed_bytes > 2 * 8 * ROWS * 4 * WIDTH * dtype.itemsize
    assert "Remade" in str(report)
    monkeypatch.setattr(planned, "recipe_for", lambda _: None)
    moving = paged(model_of(dtype=dtype), room_mib=room_mib)
    assert report.activations.written_bytes < 0.8 * moving.activations.written_bytes


def test_nothing_is_recomputed_where_all_fits_or_a_policy_places_it():
    assert paged(room_mib=400).recomputed_bytes == 0
    assert paged(policy=Policy(swap_layers="all")).recomputed_bytes == 0


def test_no_forward_runs_twice():
    def run_pass(model, step):
        loss = one_pass(model, step)
        assert [layer.runs for layer in model] == [step + 1] * 8
        return loss

    assert paged(run_pass=run_pass).recomputed_bytes > 0


def clamps_late(layer, when, gate, active):
    if when == "before" and layer.runs == 4:
        active.data.clamp_(max=0.1)


def clamps_after_saving(layer, when, gate, active):
    if when == "after" and layer.runs == 4:
        active.detach().numpy().clip(max=0.1, out=active.detach().numpy())


def changes_the_source(layer, when, gate, active):
    if when == "after" and layer.runs == 4:
        gate.data.mul_(2)


def replaces_the_data(layer, when, gate, active):
    if when == "after" and layer.runs == 4:
        active.data = active.data * 2


def keeps_the_source(layer, when, gate, active):
    layer.kept = gate


@pytest.mark.parametrize(
    "meddle",
    [clamps_late, clamps_after_saving, changes_the_source, replaces_the_data, keeps_the_source],
)
def test_writes_that_autograd_does_not_see_give_the_bits_of_plain_pytorch(meddle):
    def run_pass(model, step):
        def between():
            for layer in model:
                layer.scale.data.mul_(1.5)
                getattr(layer, "kept", torch.ones(1)).data.mul_(2)

        return one_pass(model, step, between)

    report = paged(model_of(meddle), run_pass, room_mib=ROOM_MIB + 12, steps=4)
    assert report.recomputed_bytes > 0


def test_a_graph_can_be_retained_and_outlive_its_session():
    def gradients(session):
        torch.manual_seed(0)
        model = model_of()()
        optimizer = ebbtide.AdamW(model.parameters())
        if session:
            session.attach(model, optimizer)
        for step in range(3):
            optimizer.step()
            loss = one_pass(model, step, retain_graph=True)
        if session:
            assert session.report().recomputed_bytes > 0
            session.close()
        loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    wanted = gradients(None)
    training.assert_same_tensors(gradients(tight_session(ROOM_MIB + 8)), wanted)


def test_under_autocast_and_with_other_threads_in_backward():
    def run_pass(model, step):
        threads = torch.get_num_threads()
        with torch.autocast("cpu", torch.bfloat16):
            loss = one_pass(model, step, lambda: torch.set_num_threads(3))
        torch.set_num_threads(threads)
        return loss

    assert paged(run_pass=run_pass, room_mib=ROOM_MIB // 2 + 2).recomputed_bytes > 0


def test_the_trace_and_the_picture_show_it(tmp_path):
    def update(model, optimizer):
        training.update(model, optimizer)
        session.save_trace(tmp_path / "step.json")
        session.save_picture(tmp_path / "step.svg")

    train(model_of(), one_pass, steps=1)
    session = tight_session(ROOM_MIB)
    train(model_of(), one_pass, session=session, run_update=update, steps=2)
    step = json.loads((tmp_path / "step.json").read_text())["ebbtide"]
    assert sum(size for _, size in step["recomputed"]) == session.report().recomputed_bytes > 0
    assert {step["points"][point][2] for point, _ in step["recomputed"]} == {1}
    assert ">recomputed<" in (tmp_path / "step.svg").read_text()


def test_the_choice_is_given_up_once_memory_has_long_been_ample():
    sizes = []

    def run_pass(model, step):
        loss = model(torch.randn(ROWS if step < 2 else ROWS // 16, WIDTH)).square().mean()
        loss.backward()
        sizes.append(session.report().recomputed_bytes if session else 0)
        return loss

    session = None
    train(model_of(), run_pass, steps=1)
    session = tight_session(ROOM_MIB)
    train(model_of(), run_pass, session=session, steps=24)
    assert sizes[5] > sizes[4]
    assert sizes[-1] == sizes[-2]
    assert session.report().peak_bytes <= session.report().budget_bytes + MIB
