"""PyTorch's own optimizers keep the budget, and give their own bits."""

import functools

import ebbtide
import pytest
import torch
from budgets import DEFAULT_MARGIN_MIB, MIB, tight_session, within_budget
from ebbtide._hooks import stock_steps
from fault_helpers import damage_swap_space, files_limited_to
from torch import nn, optim
from training import assert_same_tensors

OPTIONS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "RMSprop": {"momentum": 0.9, "centered": True},
}
DENSE = [
    name
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer)
    if name not in ("Optimizer", "LBFGS", "SparseAdam")
]
OPTIMIZERS = {
    **{name: functools.partial(getattr(optim, name), **OPTIONS.get(name, {})) for name in DENSE},
    "foreach": functools.partial(optim.AdamW, foreach=True),
    "fused": functools.partial(optim.AdamW, fused=True),
    "fused_SGD": functools.partial(optim.SGD, momentum=0.9, fused=True),
}


def layers(count, width):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))


def differentiate(model):
    loss = model(torch.randn(4, model[0].in_features)).sin().mean()
    loss.backward()
    return loss


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.step(functools.partial(differentiate, model))
        optimizer.zero_grad()
    return model.state_dict()


def assert_same_within_budget(make_optimizer, count, width, room_mib, **options):
    model = layers(count, width)
    wanted = train(model, make_optimizer(model.parameters()))
    with tight_session(room_mib, **options) as session:
        model = layers(count, width)
        optimizer = make_optimizer(model.parameters())
        session.attach(model, optimizer)
        with within_budget(session):
            got = train(model, optimizer, steps=2)
    assert_same_tensors(got, wanted)
    assert session.report().parameters.written_bytes > 0
    return session.report()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.thorough] * (n not in ("SGD", "Adam")))
        for n in OPTIMIZERS
    ],
)
def test_each_keeps_the_budget_from_its_first_step(name):
    assert_same_within_budget(OPTIMIZERS[name], 96, 256, room_mib=16)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_parameter_at_a_time_gives_the_same_bits(name, monkeypatch):
    def run():
        model = layers(4, 12)
        groups = [{"params": model[:3].parameters()}, {"params": model[3].parameters(), "lr": 0.1}]
        model[1].requires_grad_(False)
        return train(model, OPTIMIZERS[name](groups), steps=3)

    wanted = run()
    monkeypatch.setattr(stock_steps, "_BATCHES_IN_ROOM", 2**63)
    with ebbtide.Session("100%"):
        assert_same_tensors(run(), wanted)


def test_a_parameter_whose_update_does_not_fit_keeps_the_budget():
    """Each is 8 MiB, and with its gradient, state and scratch would need 56."""
    assert_same_within_budget(optim.AdamW, 2, 1448, room_mib=36, margin_mib=DEFAULT_MARGIN_MIB)


class Normalized(optim.AdamW):
    """Couples its parameters, outside the stock step."""

    def step(self, closure):
        loss = closure()
        gradients = [p.grad for group in self.param_groups for p in group["params"]]
        self.param_groups[0]["lr"] = 1e-3 / (1 + sum(g[0].norm().item() for g in gradients))
        super().step()
        return loss


class Unknown(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        closure()
        weights = self.param_groups[0]["params"]
        total = sum(weight.grad.norm() for weight in weights)
        for weight in weights:
            if not (state := self.state[weight]):
                state["mean"] = torch.zeros_like(weight)
            weight.data.sub_(state["mean"].lerp_(weight.grad, 0.1) / (1 + total))


@pytest.mark.parametrize("kind", [Normalized, Unknown])
def test_one_that_couples_its_parameters(kind):
    assert_same_within_budget(kind, 24, 512, room_mib=16, margin_mib=DEFAULT_MARGIN_MIB)


def test_lbfgs_stays_right():
    def run():
        model = layers(3, 96)
        optimizer = optim.LBFGS(model.parameters(), max_iter=3)
        optimizer.step(lambda: optimizer.zero_grad() or differentiate(model))
        return model.state_dict()

    wanted = run()
    with ebbtide.Session("100%"):
        assert_same_tensors(run(), wanted)


def test_hooks_and_the_closure_run_once_and_see_all_parameters(monkeypatch):
    monkeypatch.setattr(stock_steps, "_BATCHES_IN_ROOM", 2**63)
    model, seen = layers(3, 8), []
    optimizer = optim.Adam(model.parameters())
    schedule = optim.lr_scheduler.StepLR(optimizer, 1)  # it has wrapped `step` before the session

    def note(event):
        return lambda *_: seen.append((event, len(optimizer.param_groups[0]["params"])))

    optimizer.register_step_pre_hook(note("before"))
    optimizer.register_step_post_hook(note("after"))
    with ebbtide.Session("100%"):
        assert optimizer.step(lambda: note("closure")() or differentiate(model) * 0 + 7) == 7
        schedule.step()
    assert seen == [("before", 3), ("closure", 3), ("after", 3)]


def test_a_full_disk_lets_the_step_finish_and_is_raised_by_the_next_pass(disk_folder):
    def first_step(session):
        model = layers(8, 512)
        optimizer = optim.Adam(model.parameters())
        differentiate(model)
        with files_limited_to(1 if session else 2**40):
            optimizer.step()
        return model

    wanted = first_step(None).state_dict()
    with tight_session(24, path=disk_folder) as session:
        model = first_step(session)
        with pytest.raises(ebbtide.StorageError, match="Nothing was lost"):
            differentiate(model)
    assert_same_tensors(model.state_dict(), wanted)


def test_damage_stops_the_step_and_only_a_load_lets_training_go_on(disk_folder, tmp_path):
    with tight_session(16, path=disk_folder):
        model = layers(24, 512)
        optimizer = optim.SGD(model.parameters())
        ebbtide.save(tmp_path, model, optimizer)
        differentiate(model)
        damage_swap_space(disk_folder)
        with pytest.raises(ebbtide.StorageError, match="damaged on disk"):
            optimizer.step()
        with pytest.raises(ebbtide.Error, match="half done"):
            optimizer.step()
        model.zero_grad()
        ebbtide.load(tmp_path, model, optimizer)
        got = train(model, optimizer, steps=0)
    assert_same_tensors(got, layers(24, 512).state_dict())


def in_turn(model, optimizers):
    for optimizer in optimizers:
        differentiate(model)
        optimizer.step()
        model.zero_grad()


def after_one_pass(model, optimizers):
    differentiate(model)
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()


@pytest.mark.parametrize(
    ("kind", "one_round"),
    [
        (functools.partial(ebbtide.AdamW, overlap=True), after_one_pass),
        (optim.Adam, after_one_pass),
        (optim.Adam, in_turn),
    ],
    ids=["overlapped", "stock", "in_turn"],
)
def test_several_optimizers_share_one_plan(kind, one_round):
    small = layers(2, 512)
    one_round(small, [kind(small.parameters())])
    with tight_session(24) as session:
        model = layers(12, 512)
        optimizers = [kind(part.parameters()) for part in (model[:5], model[5:])]
        for optimizer in optimizers:
            session.attach(model, optimizer)
        reports = [one_round(model, optimizers) or session.report() for _ in range(8)]
    assert reports[-1].steps - reports[3].steps == 4
    assert reports[-1].read_bytes - reports[3].read_bytes > 64 * MIB
    assert reports[-1].missed_bytes - reports[3].missed_bytes <= 8 * MIB
