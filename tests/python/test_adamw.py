"""ebbtide.AdamW against PyTorch's, with no session."""

import contextlib
import copy
import math
import pickle

import ebbtide
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from training import misaligned

SHAPES = [(1,), (), (37,), (129, 65), (3, 5, 7, 2), (0, 4)]


def twin_parameters(shapes=SHAPES, dtype=torch.float32):
    torch.manual_seed(0)
    ours = [nn.Parameter(torch.randn(shape).to(dtype)) for shape in shapes]
    return ours, [nn.Parameter(p.detach().to(torch.float32, copy=True)) for p in ours]


def give_gradients(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        a.grad = torch.randn(a.shape).to(a.dtype)
        b.grad = a.grad.to(b.dtype, copy=True)


def step_both(first, second, steps):
    ours, theirs = ([p for g in o.param_groups for p in g["params"]] for o in (first, second))
    for _ in range(steps):
        give_gradients(ours, theirs)
        first.step()
        second.step()


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"amsgrad": True},
        {"maximize": True},
        {"lr": torch.tensor(3e-3), "betas": (0.3, 0.95), "eps": 1e-4, "weight_decay": 0.2},
    ],
)
def test_matches_pytorch_over_100_steps(options):
    ours, theirs = twin_parameters()
    mine, reference = ebbtide.AdamW(ours, **options), torch.optim.AdamW(theirs, **options)
    step_both(mine, reference, 100)
    assert_close(ours, theirs)
    assert_close(mine.state_dict()["state"], reference.state_dict()["state"])


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    order=st.randoms(use_true_random=False),
    gap=st.integers(1, 2),
    amsgrad=st.booleans(),
)
def test_any_strides(shape, order, gap, amsgrad):
    dimensions = order.sample(range(len(shape)), len(shape))
    torch.manual_seed(0)
    base = torch.randn([gap * n for n in shape])
    untouched = base.clone()
    every = (slice(None, None, gap),) * len(shape)
    ours = [nn.Parameter(base[every].permute(dimensions))]
    theirs = [nn.Parameter(ours[0].detach().contiguous().clone())]
    step_both(ebbtide.AdamW(ours, amsgrad=amsgrad), torch.optim.AdamW(theirs, amsgrad=amsgrad), 3)
    untouched[every].permute(dimensions).copy_(theirs[0].detach())
    assert_close(base, untouched)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_alignment_changes_nothing(dtype):
    aligned, _ = twin_parameters([(300, 701)], dtype)
    odd = [nn.Parameter(misaligned(aligned[0]))]
    first, second = ebbtide.AdamW(aligned, amsgrad=True), ebbtide.AdamW(odd, amsgrad=True)
    for _ in range(3):
        give_gradients(aligned, odd)
        odd[0].grad = misaligned(odd[0].grad)
        assert first.clip_grad_norm_(1.0) == second.clip_grad_norm_(1.0)
        first.step()
        second.step()
    assert torch.equal(aligned[0], odd[0])


def test_groups_schedulers_and_closures():
    def run(kind, parameters):
        groups = [{"params": parameters[:3], "weight_decay": 0.0}, {"params": parameters[3:]}]
        optimizer = kind(groups)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01], total_steps=20)

        def closure():
            optimizer.zero_grad()
            loss = sum(p.sin().sum() for p in parameters)
            loss.backward()
            return loss

        for _ in range(20):
            loss = optimizer.step(closure)
            schedule.step()
        return loss

    ours, theirs = twin_parameters()
    assert_close(run(ebbtide.AdamW, ours), run(torch.optim.AdamW, theirs))
    assert_close(ours, theirs)


def test_steps_are_counted_per_parameter_and_skipped_without_a_gradient():
    ours, theirs = twin_parameters()
    mine, reference = ebbtide.AdamW(ours), torch.optim.AdamW(theirs)
    for step in range(6):
        give_gradients(ours, theirs)
        for index in (0, 2 + step % 2):
            ours[index].grad = theirs[index].grad = None
        mine.step()
        reference.step()
    assert_close(ours, theirs)
    assert ours[0] not in mine.state
    assert [mine.state[p]["step"] for p in ours[1:4]] == [6, 3, 3]


@pytest.mark.parametrize("max_norms", [[1.0], [1e6], [0.0], [5.0, 2.0]])
def test_clipping_matches_pytorch(max_norms):
    ours, theirs = twin_parameters([*SHAPES, (300, 700)])
    mine, reference = ebbtide.AdamW(ours), torch.optim.AdamW(theirs)
    for _ in range(5):
        give_gradients(ours, theirs)
        for max_norm in max_norms:
            wanted = nn.utils.clip_grad_norm_(theirs, max_norm)
            assert_close(mine.clip_grad_norm_(max_norm), wanted)
        mine.step()
        reference.step()
    assert_close(mine.state_dict()["state"], reference.state_dict()["state"])


def test_the_scale_of_a_skipped_step_is_forgotten():
    ours, theirs = twin_parameters()
    mine, reference = ebbtide.AdamW(ours), torch.optim.AdamW(theirs)
    give_gradients(ours, theirs)
    ours[2].grad[0] = math.nan
    assert mine.clip_grad_norm_(1.0).isnan()
    mine.zero_grad()
    step_both(mine, reference, 2)
    assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_follows_fp32_master_weights(dtype):
    ours, theirs = twin_parameters(dtype=dtype)
    mine, reference = ebbtide.AdamW(ours, lr=1e-4), torch.optim.AdamW(theirs, lr=1e-4)
    step_both(mine, reference, 100)
    masters = [state["master"] for state in mine.state_dict()["state"].values()]
    assert_close(masters, theirs)
    assert all(torch.equal(p, master.to(dtype)) for p, master in zip(ours, masters, strict=True))

    ours[3].data.fill_(100.0)
    theirs[3].data.fill_(100.0)
    step_both(mine, reference, 1)
    # A bf16 weight keeps its remainder, of at most half its last place.
    master = mine.state_dict()["state"][3]["master"]
    torch.testing.assert_close(master, theirs[3], rtol=1e-5, atol=0.25 * (dtype is torch.bfloat16))


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(
    ("source", "target"),
    [(ebbtide.AdamW, torch.optim.AdamW), (torch.optim.AdamW, ebbtide.AdamW)],
)
def test_state_dict_goes_both_ways(source, target, amsgrad):
    first, second = twin_parameters()
    giver = source(first, lr=0.02, amsgrad=amsgrad)
    step_both(giver, source(second, lr=0.02, amsgrad=amsgrad), 5)
    taker = target(second)
    taker.load_state_dict(copy.deepcopy(giver.state_dict()))
    assert taker.state_dict()["param_groups"] == giver.state_dict()["param_groups"]
    step_both(giver, taker, 5)
    assert_close(first, second)


def test_low_precision_state_is_loaded_without_rounding():
    ours, _ = twin_parameters(dtype=torch.bfloat16)
    first = ebbtide.AdamW(ours)
    give_gradients(ours, ours)
    first.step()
    second = ebbtide.AdamW(ours)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    torch.testing.assert_close(
        second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0
    )


def test_mismatched_state_is_refused_and_changes_nothing():
    ours, theirs = twin_parameters()
    mine, reference = ebbtide.AdamW(ours), torch.optim.AdamW(theirs)
    step_both(mine, reference, 2)
    wrong = copy.deepcopy(reference.state_dict())
    wrong["state"][3]["exp_avg"] = torch.zeros(2)
    with pytest.raises(ValueError, match="exp_avg has the shape"):
        mine.load_state_dict(wrong)
    with pytest.raises(ValueError, match=r"groups of \[1\] parameters"):
        mine.load_state_dict(torch.optim.AdamW(theirs[:1]).state_dict())
    momentum = torch.optim.SGD(copy.deepcopy(theirs), momentum=0.9)
    give_gradients(ours, momentum.param_groups[0]["params"])
    momentum.step()
    with pytest.raises(ValueError, match="not AdamW's"):
        mine.load_state_dict(momentum.state_dict())
    step_both(mine, reference, 2)
    assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_entries_that_are_not_adamws_own_are_loaded_as_by_pytorch():
    def loaded(kind):
        weight = nn.Parameter(torch.ones(4))
        weight.grad = torch.ones(4)
        saving, loading = kind([weight]), kind([weight])
        saving.step()
        saving.state["progress"] = {"tokens": 4096}
        saving.state[weight]["average"] = torch.ones(4, dtype=torch.float64)
        saving.param_groups[0] |= {"name": "all", "decoupled_weight_decay": False}
        loading.load_state_dict(saving.state_dict())
        loading.step()
        return loading.state_dict()

    ours, theirs = loaded(ebbtide.AdamW), loaded(torch.optim.AdamW)
    assert_close(ours["state"], theirs["state"])
    assert ours["param_groups"] == theirs["param_groups"]


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("keys", [{"lr": -0.01}, {"weight_decay": -0.5}, {}])
def test_scheduled_values_below_zero_and_a_parameter_listed_twice(keys):
    ours, theirs = twin_parameters()
    mine, reference = ebbtide.AdamW([*ours, ours[2]]), torch.optim.AdamW([*theirs, theirs[2]])
    for optimizer in (mine, reference):
        optimizer.param_groups[0] |= keys
    step_both(mine, reference, 3)
    assert_close(ours, theirs)
    assert mine.state[ours[2]]["step"] == 6


@pytest.mark.parametrize(
    "keys", [{"decoupled_weight_decay": False}, {"differentiable": True}, {"capturable": True}]
)
def test_group_keys_that_it_cannot_honour_are_refused(keys):
    weights, _ = twin_parameters()
    with pytest.raises(ValueError, match=next(iter(keys))):
        ebbtide.AdamW([{"params": weights} | keys])
    optimizer = ebbtide.AdamW(weights)
    optimizer.param_groups[0] |= keys
    with pytest.raises(ValueError, match=next(iter(keys))):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("source", [torch.optim.AdamW, ebbtide.AdamW])
def test_a_distributed_checkpoint_loads_with_or_without_master_weights(source, tmp_path):
    def trained(kind):
        model = nn.Linear(16, 16).bfloat16()
        optimizer = kind(model.parameters())
        model(torch.randn(4, 16).bfloat16()).square().sum().backward()
        optimizer.step()
        return model, optimizer, dict(enumerate(get_state_dict(model, optimizer)))

    (old_model, old, saved), (model, optimizer, loaded) = trained(source), trained(ebbtide.AdamW)
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=loaded[0], optim_state_dict=loaded[1])
    wanted = {"master": old_model.weight.detach()} | old.state_dict()["state"][0]
    got = optimizer.state_dict()["state"][0]
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_dtype=False)


def test_a_step_that_is_repeated_after_a_hook_has_failed_updates_once():
    def fail(*_):
        handle.remove()
        raise OSError

    ours, theirs = twin_parameters()
    mine, reference = ebbtide.AdamW(ours), ebbtide.AdamW(theirs)
    give_gradients(ours, theirs)
    handle = mine.register_step_post_hook(fail)
    norms = []
    for optimizer in (mine, mine, reference):
        with contextlib.suppress(OSError):
            norms.append(optimizer.clip_grad_norm_(1.0))
            optimizer.step()
    assert all(map(torch.equal, ours, theirs))
    assert norms[0] == norms[1] == norms[2]
    mine.step()
    assert mine.state[ours[0]]["step"] == 2


def test_it_pickles():
    ours, _ = twin_parameters()
    mine = ebbtide.AdamW(ours, overlap=True)
    give_gradients(ours, ours)
    mine.step()
    twin = pickle.loads(pickle.dumps(mine))
    step_both(mine, twin, 2)
    assert all(map(torch.equal, ours, twin.param_groups[0]["params"]))


def test_a_sparse_gradient_is_refused_before_anything_changes():
    dense, embedding = nn.Parameter(torch.ones(4)), nn.Embedding(5, 3, sparse=True)
    optimizer = ebbtide.AdamW([dense, embedding.weight])
    (dense.sum() + embedding(torch.tensor([1])).sum()).backward()
    with pytest.raises(TypeError, match="sparse gradients"):
        optimizer.step()
    assert torch.equal(dense, torch.ones(4))
    assert not optimizer.state


@pytest.mark.parametrize("change", ["shape", "gradient", "type", "strides"])
def test_what_changes_between_steps_is_checked_again(change):
    ours, theirs = twin_parameters([(4, 6)])
    mine, reference = ebbtide.AdamW(ours), torch.optim.AdamW(theirs)
    step_both(mine, reference, 2)
    moment = mine.state[ours[0]]["exp_avg"]
    if change == "shape":
        moment.data = moment.data[:2]
    elif change == "gradient":
        ours[0].grad.data = torch.ones(2)
    else:
        moment.data = moment.double() if change == "type" else moment.t().contiguous().t()
        step_both(mine, reference, 2)
        assert_close(ours, theirs)
        return
    with pytest.raises(ValueError, match="has the shape"):
        mine.step()


def test_other_types_are_refused():
    parameter = nn.Parameter(torch.ones(4, dtype=torch.float64))
    parameter.grad = torch.ones_like(parameter)
    with pytest.raises(TypeError, match="float64"):
        ebbtide.AdamW([parameter]).step()


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"lr": math.nan},
        {"betas": (0.9, 1.0)},
        {"eps": -1e-8},
        {"weight_decay": -0.1},
        {"capturable": True},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ebbtide.AdamW([nn.Parameter(torch.ones(1))], **options)
