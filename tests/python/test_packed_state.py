"""bf16 master weights in 16 bits, and moments in 8."""

import copy
import pickle

import ebbtide
import pytest
import torch
import training
from budgets import tight_session, within_budget
from checkpoint_helpers import is_same, snapshot
from ebbtide._optim import packing
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed
from training import assert_same_tensors, light_pass, train

SHAPES = [(), (37,), (65, 33), (0, 4)]


def job(dtype=torch.bfloat16, shapes=SHAPES, **options):
    torch.manual_seed(0)
    model = nn.ParameterList(torch.randn(shape).bfloat16().to(dtype) for shape in shapes)
    return model, ebbtide.AdamW(model.parameters(), **options)


def take_steps(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for weight in model:
            weight.grad = torch.randn(weight.shape).bfloat16().to(weight.dtype)
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def entries(optimizer, name):
    return [state[name] for state in optimizer.state_dict()["state"].values()]


@pytest.fixture(autouse=True)
def _short_slices(monkeypatch, request):
    if "budget" not in request.node.name:
        monkeypatch.setattr(packing, "_SLICE_COUNT", 1024)


@pytest.mark.parametrize("state_bits", [8, 32])
def test_a_packed_master_has_the_bits_of_an_fp32_weight_ties_included(state_bits):
    # With these, each step moves a weight by half of the last place of those from 1 to 2.
    options = {"lr": 2**-8, "betas": (0.0, 0.0), "eps": 0.0, "weight_decay": 0.0}
    for chosen in (options, {}):
        model, optimizer = take_steps(*job(state_bits=state_bits, **chosen), range(5))
        wide, _ = take_steps(*job(torch.float32, state_bits=state_bits, **chosen), range(5))
        assert is_same(entries(optimizer, "master"), [weight.detach() for weight in wide])
        assert all(map(torch.equal, model, wide.bfloat16()))
        assert optimizer.state[model[2]]["master_ties"].any() or not chosen


@pytest.mark.parametrize(("state_bits", "size_bytes"), [(32, 10.04), (8, 4.29)])
def test_the_state_is_small(state_bits, size_bytes):
    model, optimizer = take_steps(*job(shapes=[(4096,)], state_bits=state_bits), [0])
    assert sum(array.nbytes for array in optimizer.state[model[0]].values()) < size_bytes * 4096


def test_what_is_written_into_a_weight_stays():
    model, optimizer = take_steps(*job(), range(3))
    before = entries(optimizer, "master")[2]
    for row, value in enumerate([0.0, -0.0, 100.5, torch.inf]):
        model[2].data[row] = value
    written = model[2].detach().clone()
    optimizer.param_groups[0]["lr"] = 0.0
    for _ in range(2):
        master = entries(optimizer, "master")[2]
        assert torch.equal(master.bfloat16(), written)
        assert torch.equal(master[4:], before[4:])
        take_steps(model, optimizer, [3])
    assert torch.equal(model[2], written)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_eight_bits_stay_near_thirty_two(amsgrad):
    start, _ = job(torch.float32)
    narrow, wide = (
        take_steps(*job(torch.float32, state_bits=bits, amsgrad=amsgrad), range(50))[0][2]
        for bits in (8, 32)
    )
    assert 0 < (narrow - wide).norm() < 0.03 * (wide - start[2]).norm()


@pytest.mark.parametrize("way", ["state_dict", "checkpoint", "pickle", "flat"])
@pytest.mark.parametrize("state_bits", [8, 32])
def test_a_run_resumes_with_the_same_bits(way, state_bits, tmp_path):
    first = take_steps(*job(state_bits=state_bits), range(3))
    second = take_steps(*job(state_bits=state_bits), [9])
    if way == "checkpoint":
        ebbtide.save(tmp_path, *first)
        ebbtide.load(tmp_path, *second)
    elif way == "pickle":
        second = pickle.loads(pickle.dumps(first))
    elif way == "flat":
        options = distributed.StateDictOptions(flatten_optimizer_state_dict=True)
        state = distributed.get_optimizer_state_dict(*first, options=options)
        distributed.set_optimizer_state_dict(*second, copy.deepcopy(state), options=options)
    else:
        second[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
    second[0].load_state_dict(first[0].state_dict())  # last, which must make no difference
    assert is_same(*(snapshot(*take_steps(*each, range(3, 6))) for each in (first, second)))


def test_checkpoints_go_between_eight_bits_and_thirty_two(tmp_path):
    wide, narrow = take_steps(*job(), range(3)), job(state_bits=8)
    ebbtide.save(tmp_path, *wide)
    ebbtide.load(tmp_path, *narrow)
    assert narrow[1].state[narrow[0][2]]["exp_avg_codes"].dtype is torch.int8
    assert is_same(entries(narrow[1], "master"), entries(wide[1], "master"))
    torch.testing.assert_close(
        *(entries(o, "exp_avg") for _, o in (narrow, wide)), rtol=0, atol=5e-3
    )
    ebbtide.save(tmp_path, *take_steps(*narrow, [3]))
    ebbtide.load(tmp_path, *wide)
    assert is_same(snapshot(*wide), snapshot(*narrow))


@pytest.mark.parametrize("change", ["strides", "type", "state"])
def test_packed_state_follows_a_change(change):
    model, optimizer = take_steps(*job(state_bits=8), range(3))
    wanted = entries(optimizer, "exp_avg")[2]
    if change == "strides":
        model[2].data = model[2].data.t().contiguous().t()
    elif change == "type":
        model.float()
    else:
        wanted = optimizer.state[model[2]]["exp_avg"] = torch.ones_like(wanted)
    optimizer.param_groups[0]["betas"] = (1 - 1e-9, 0.999)
    take_steps(model, optimizer, [3])
    torch.testing.assert_close(entries(optimizer, "exp_avg")[2], wanted, rtol=0, atol=5e-3)


def test_other_widths_are_refused():
    with pytest.raises(ValueError, match="state_bits must be 8 or 32"):
        job(state_bits=16)


def test_eight_bits_in_backward_are_those_of_the_plain_loop():
    def make_model():
        return training.LanguageModel(width=16, depth=1).bfloat16()

    runs = [
        train(make_model, light_pass, run_update=step_alone, state_bits=8, in_backward=early)
        for early in (False, True)
    ]
    assert_same_tensors(runs[0].weights, runs[1].weights)


def step_alone(_, optimizer):
    optimizer.step()
    optimizer.zero_grad()


class Squares(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count).bfloat16())

    def forward(self, step):
        return self.weight[step::3].square().sum()


class Sum(nn.Sequential):
    def forward(self, step):
        return sum(layer(step) for layer in self)


@pytest.mark.parametrize("state_bits", [8, 32])
def test_a_budget_changes_no_bit_and_holds_through_a_checkpoint(state_bits, tmp_path):
    def run(session):
        torch.manual_seed(0)
        sizes = [(1 << 20) + 5] * 6 + [20_000]
        model = Sum(*map(Squares, sizes))
        optimizer = ebbtide.AdamW(model.parameters(), overlap=True, state_bits=state_bits)
        if session:
            session.attach(model, optimizer)
        for step in range(3):
            model(step).backward()
            training.update(model, optimizer)
            if session and step == 1:
                assert type(model[-1].weight) is not nn.Parameter, "its update must wait"
                with within_budget(session):
                    ebbtide.save(tmp_path, model, optimizer)
                    ebbtide.load(tmp_path, model, optimizer)
        return model, optimizer

    wanted = run(None)
    with tight_session(24) as session:
        got = run(session)
        assert session.report().optimizer_state.read_bytes > 0
    assert is_same(snapshot(*got), snapshot(*wanted))
