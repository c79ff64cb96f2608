"""Gradient checkpointing, autocast and GradScaler, where the weights alone exceed the budget."""

import contextlib
import functools

import ebbtide
import pytest
import torch
from budgets import MIB, tight_session, within_budget
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import Block, LanguageModel, assert_same_tensors, tokens

ROOM_MIB = 16


class Checkpointed(Block):
    def __init__(self, width, reentrant):
        super().__init__(width, dropout=0.1)
        self.reentrant = reentrant

    def forward(self, x):
        if self.reentrant is None or not torch.is_grad_enabled():
            return super().forward(x)
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


def make_model(reentrant=None):
    """41 MiB of weights. The first layer runs twice, which autocast's cache rounds differently."""
    model = LanguageModel(width=256, depth=16, block=Checkpointed, reentrant=reentrant)
    model.layers.append(model.layers[0])
    return model


def run(make_model, loop, session=None, **options):
    with session or contextlib.nullcontext():
        torch.manual_seed(0)
        model = make_model()
        optimizer = ebbtide.AdamW(model.parameters(), **options)
        if session:
            session.attach(model, optimizer)
        with within_budget(session) if session else contextlib.nullcontext():
            seen = loop(model, optimizer)
            optimizer.wait()
    return seen, model.state_dict()


def assert_same_in_a_budget(make_model, loop, **options):
    seen, weights = run(make_model, loop, **options)
    session = tight_session(ROOM_MIB)
    paged_seen, paged_weights = run(make_model, loop, session, **options)
    assert paged_seen == seen
    assert_same_tensors(paged_weights, weights)
    report = session.report()
    assert report.stray_overshoots == 0
    assert report.optimizer_state.peak_disk_bytes > 2 * ROOM_MIB * MIB
    return seen, weights


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("autocast", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_checkpointing_and_autocast(reentrant, autocast):
    def loop(model, optimizer):
        seen = []
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = model(tokens(1, 8))
            loss.backward()
            seen += [loss.item(), optimizer.clip_grad_norm_(1.0).item()]
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            seen.append(model(tokens(1, 8)).item())
            assert torch.is_autocast_cache_enabled()
        return seen

    assert_same_in_a_budget(functools.partial(make_model, reentrant), loop, overlap=not autocast)


@pytest.mark.parametrize(
    ("clipping", "overlap", "set_to_none"),
    [
        ("ours", False, True),
        ("ours", True, False),
        ("stock", True, True),
        pytest.param(None, False, True, marks=pytest.mark.thorough),
    ],
)
def test_a_grad_scaler_skips_a_step(clipping, overlap, set_to_none):
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        seen = []
        for step in range(4):
            loss = model(tokens(1, 8))
            scaler.scale(loss * (torch.inf if step == 1 else 1)).backward()
            if clipping:
                scaler.unscale_(optimizer)
            if clipping == "ours":
                optimizer.clip_grad_norm_(0.1)
            elif clipping == "stock":
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            # As Trainer does, which tells the optimizer nothing.
            (model if set_to_none else optimizer).zero_grad(set_to_none)
            seen.append((loss.item(), scaler.get_scale()))
        return [*seen, int(optimizer.state[model.head.weight]["step"])]

    (*seen, steps), weights = assert_same_in_a_budget(make_model, loop, overlap=overlap)
    assert steps == 3
    assert [scale for _, scale in seen] == [1024, 512, 512, 512]
    assert all(weight.isfinite().all() for weight in weights.values())


@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_scale_of_a_skipped_step_is_forgotten(set_to_none):
    model = nn.Linear(4, 1, bias=False)
    optimizer = ebbtide.AdamW(model.parameters())
    model(torch.full((4,), torch.inf)).backward()
    assert optimizer.clip_grad_norm_(1.0) == torch.inf
    model.zero_grad(set_to_none)
    model(torch.ones(4)).backward()
    assert optimizer.clip_grad_norm_(1.0) == 2
