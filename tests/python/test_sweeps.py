"""Code that goes through all the weights or gradients, with no hook, keeps the budget."""

import copy

import pytest
import torch
import torch.nn.functional as F
from budgets import DEFAULT_MARGIN_MIB, tight_session, within_budget
from torch import nn
from torch.optim import swa_utils

WIDTH = 1024


def log_norms(model, folder):
    return [weight.grad.norm().item() for weight in model.parameters()]


def clip_by_value(model, folder):
    nn.utils.clip_grad_value_(model.parameters(), 1e-6)


def clip_by_norm(model, folder):
    return nn.utils.clip_grad_norm_(model.parameters(), 1e-6).item()


def unscale(model, folder):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.unscale_(torch.optim.SGD(model.parameters()))


def average(model, folder):
    mean = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn())
    for _ in range(2):
        mean.update_parameters(model)
    return [weight.sum().item() for weight in mean.parameters()]


def save_and_load(model, folder):
    torch.save(model.state_dict(), folder / "weights.pt")
    model.load_state_dict(torch.load(folder / "weights.pt"))


def use_weights_without_their_modules(model, folder):
    x = torch.ones(4, WIDTH)
    with torch.no_grad():
        return [F.linear(x, layer.weight).sum().item() for layer in reversed(model)]


def copy_the_model(model, folder):
    return copy.deepcopy(model)[-1].weight.sum().item()


def run(sweep, folder, count, session=None):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count)))
    if session:
        session.attach(model)
    model(torch.ones(4, WIDTH)).sin().mean().backward()
    result = sweep(model, folder)
    return result, [t.sum().item() for weight in model.parameters() for t in (weight, weight.grad)]


@pytest.mark.parametrize(
    "sweep",
    [
        log_norms,
        clip_by_norm,
        average,
        save_and_load,
        *(
            pytest.param(sweep, marks=pytest.mark.thorough)
            for sweep in (clip_by_value, unscale, use_weights_without_their_modules, copy_the_model)
        ),
    ],
)
def test_a_sweep_keeps_the_budget(sweep, tmp_path):
    """Over 64 MiB of weights, and as much of gradients."""

    def watched(model, folder):
        with within_budget(session):
            return sweep(model, folder)

    wanted = run(sweep, tmp_path, 16)
    with tight_session(16, margin_mib=DEFAULT_MARGIN_MIB) as session:
        assert run(watched, tmp_path, 16, session) == wanted
