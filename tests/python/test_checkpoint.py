"""What a checkpoint holds, and that it all comes back."""

import collections
import enum
import io
import sys
from contextlib import contextmanager
from pathlib import Path

import ebbtide
import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoint_helpers import Awkward, is_same, snapshot, train, trained
from ebbtide import _checkpoint
from ebbtide._checkpoint import stream, tensor_file
from ebbtide._pager import paging
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

OPTIMIZERS = {
    "ASGD": {},
    "Adadelta": {},
    "Adafactor": {},
    "Adagrad": {},
    "Adam": {"amsgrad": True, "lr": torch.tensor(0.01), "betas": (0.8, 0.9)},
    "AdamW": {},
    "Adamax": {},
    "LBFGS": {"max_iter": 2, "lr": 0.1},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {},
    "SGD": {"lr": 0.01, "momentum": 0.9},
}


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def assert_resumes(path, build, steps_before_loading=0):
    model, optimizer = build(0)
    train(model, optimizer, range(3))
    ebbtide.save(path, model, optimizer)
    other, other_optimizer = build(1)
    train(other, other_optimizer, range(steps_before_loading))
    ebbtide.load(path, other, other_optimizer)
    for pair in (model, optimizer), (other, other_optimizer):
        train(*pair, range(3, 6))
    assert is_same(snapshot(other, other_optimizer), snapshot(model, optimizer))


@pytest.mark.parametrize("steps_before_loading", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_resumes_exactly(tmp_path, name, dtype, steps_before_loading):
    def build(seed):
        model = Awkward(seed).to(dtype)
        if name == "LBFGS":  # it takes no transposed parameter
            model.mix.data = model.mix.data.contiguous()
        return model, getattr(torch.optim, name)(model.parameters(), **OPTIMIZERS[name])

    assert_resumes(tmp_path, build, steps_before_loading)


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict:FutureWarning")
def test_state_keeps_its_types_on_a_pytorch_that_casts_it(tmp_path, monkeypatch):
    def build(seed):
        model = Awkward(seed).bfloat16()
        return model, torch.optim.NAdam(model.parameters())

    monkeypatch.delattr(torch.optim, "preserve_state_dtype_on_load", raising=False)
    assert_resumes(tmp_path, build)


@pytest.mark.parametrize("steps_before_loading", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_our_adamw_resumes_exactly(tmp_path, dtype, steps_before_loading):
    def build(seed):
        model = Awkward(seed).to(dtype)
        return model, ebbtide.AdamW(model.parameters(), amsgrad=True)

    assert_resumes(tmp_path, build, steps_before_loading)


def test_both_adamws_load_each_others_checkpoints(tmp_path):
    model, optimizer = trained(0)
    ebbtide.save(tmp_path, model, optimizer)
    for kind in ebbtide.AdamW, torch.optim.AdamW:
        other = Awkward(1)
        other_optimizer = kind(other.parameters())
        ebbtide.load(tmp_path, other, other_optimizer)
        assert is_same(snapshot(other, other_optimizer), snapshot(model, optimizer))
        ebbtide.save(tmp_path, other, other_optimizer)


def test_sparse_momentum_resumes(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Embedding(7, 4, sparse=True)
        model.register_buffer("graph", torch.randn(3, 3).relu().to_sparse())
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    assert_resumes(tmp_path, build)


def test_new_state_gets_the_layout_that_it_had(tmp_path):
    def build():
        model = nn.Conv2d(2, 3, (4, 5)).to(memory_format=torch.channels_last)
        return model, torch.optim.AdamW(model.parameters())

    model, optimizer = build()
    model(torch.randn(1, 2, 5, 5)).sum().backward()
    optimizer.step()
    ebbtide.save(tmp_path, model, optimizer)
    other, other_optimizer = build()
    ebbtide.load(tmp_path, other, other_optimizer)
    assert is_same(snapshot(other_optimizer), snapshot(optimizer))
    assert other_optimizer.state[other.weight]["exp_avg"].stride() == other.weight.stride()


def test_loading_keeps_tensors_and_ties_in_place(tmp_path):
    ebbtide.save(tmp_path, *trained(0))
    model, optimizer = trained(1)

    def addresses():
        return [
            (p.data_ptr(), optimizer.state[p]["exp_avg"].data_ptr()) for p in model.parameters()
        ]

    before = addresses()
    ebbtide.load(tmp_path, model, optimizer)
    assert addresses() == before
    assert model.head.weight is model.embedding.weight


def test_backward_notices_a_load_since_its_forward(tmp_path):
    model = nn.Linear(2, 2)
    ebbtide.save(tmp_path, model)
    loss = model.weight.square().sum()
    ebbtide.load(tmp_path, model)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_tied_weights_fill_an_untied_model(tmp_path):
    model, untied = Awkward(0), Awkward(1)
    untied.head.weight = nn.Parameter(torch.zeros(7, 4))
    ebbtide.save(tmp_path, model)
    ebbtide.load(tmp_path, untied)
    assert is_same(snapshot(untied), snapshot(model))


def test_an_optimizer_saved_before_its_first_step_clears_the_state(tmp_path):
    model = Awkward(0)
    ebbtide.save(tmp_path, model, torch.optim.AdamW(model.parameters(), lr=0.5))
    other, optimizer = trained(1)
    ebbtide.load(tmp_path, other, optimizer)
    assert not optimizer.state
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_the_model_loads_without_its_optimizer(tmp_path):
    model, optimizer = trained(0)
    ebbtide.save(tmp_path / "new" / "folder", model, optimizer)
    other = Awkward(1)
    ebbtide.load(str(tmp_path / "new" / "folder"), other)
    assert is_same(snapshot(other), snapshot(model))


def test_hooks_that_convert_the_state_run_both_ways(tmp_path):
    def build():
        model = nn.Linear(2, 2)
        model.register_state_dict_post_hook(lambda _, s, *__: s.update(bias=s["bias"].double()))
        return model

    model, other = build(), build()
    ebbtide.save(tmp_path, model)
    ebbtide.load(tmp_path, other)
    assert torch.equal(other.bias, model.bias)


def test_extra_state_keeps_its_types(tmp_path):
    model, other = Awkward(0), Awkward(1)
    model.notes = {
        (1, "a"): [None, True, 2**70, -0.1, float("-inf"), float("nan"), "é\udcff", b"\0\xff"],
        "tensor": {"dict": (), 1: {2}, "1": frozenset("x"), "dtype": torch.bfloat16},
        "a.b": torch.ones(1),
        "a": {"b": torch.zeros(2)},
    }
    ebbtide.save(tmp_path, model)
    ebbtide.load(tmp_path, other)
    assert is_same(other.notes, model.notes)

    model.notes = [np.float32(0.5), np.int64(3)]
    ebbtide.save(tmp_path, model)
    ebbtide.load(tmp_path, other)
    assert is_same(other.notes, [0.5, 3])


@pytest.mark.parametrize(
    ("value", "error", "words"),
    [
        (object(), TypeError, "a object"),
        (enum.IntEnum("Mode", "on").on, TypeError, "a Mode"),
        (collections.namedtuple("Pair", "a b")(1, 2), TypeError, "a Pair"),
        (torch.zeros(1, dtype=torch.complex128), TypeError, "complex128"),
        (torch.zeros(1, device="meta"), ValueError, "meta device"),
        (nn.UninitializedBuffer(), ValueError, "lazy"),
    ],
    ids=["object", "enum", "namedtuple", "complex128", "meta", "lazy"],
)
def test_what_cannot_be_stored_is_named(tmp_path, value, error, words):
    model = Awkward(0)
    model.notes = {"odd": value}
    with pytest.raises(error, match=f"'_extra_state.odd'.*{words}"):
        ebbtide.save(tmp_path, model)
    assert not list(tmp_path.iterdir())


def test_wrong_arguments_raise_type_error(tmp_path):
    model, optimizer = trained(0)
    for function in ebbtide.save, ebbtide.load:
        for arguments in (model, tmp_path), (tmp_path, model.state_dict()), (tmp_path, model, {}):
            with pytest.raises(TypeError):
                function(*arguments)
    with pytest.raises(TypeError, match="not AdamW"):
        ebbtide.save(tmp_path, optimizer, model)


def test_the_safetensors_package_reads_the_files(tmp_path):
    model, optimizer = trained(0)
    for name, dtype in tensor_file.DTYPES.items():
        model.register_buffer(name, (torch.rand(3) * 9).to(dtype))
    ebbtide.save(tmp_path, model, optimizer)

    wanted = dict(model.state_dict())
    del wanted["head.weight"]
    wanted["_extra_state.history"] = wanted.pop("_extra_state")["history"]
    assert is_same(safetensors.torch.load_file(*tmp_path.glob("model.*")), wanted)
    stored = safetensors.torch.load_file(*tmp_path.glob("optimizer.*"))
    assert is_same(stored["state.0.exp_avg"], optimizer.state[model.mix]["exp_avg"])


@st.composite
def views(draw, shape):
    """A tensor of this shape, with its dimensions in any order and gaps between its elements."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.integers(1, 3)) for _ in shape]
    base = torch.randn([shape[dim] * steps[dim] for dim in order])
    base = base.permute([order.index(dim) for dim in range(len(shape))])
    return base[tuple(slice(None, None, step) for step in steps)]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(data=st.data(), shape=st.lists(st.integers(0, 9), max_size=3))
def test_any_layout_moves_a_slice_at_a_time(tmp_path_factory, data, shape):
    source, target = data.draw(views(shape)), data.draw(views(shape))
    held = {False: 0, True: 0}

    @contextmanager
    def resident(view, *, write=False):
        last = sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
        assert (last + 1) * view.itemsize <= stream.SLICE_BYTES
        held[write] += view.numel()
        yield

    path = tmp_path_factory.mktemp("layout")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "SLICE_BYTES", 64)
        patch.setattr(paging, "resident", resident)
        ebbtide.save(path, holding(x=source))
        ebbtide.load(path, holding(x=target))
    assert torch.equal(target, source)
    assert held == {False: source.numel(), True: source.numel()}


def test_expanded_and_conjugate_views_come_back(tmp_path):
    def build():
        conjugate = torch.randn(3, dtype=torch.complex64).conj()
        return holding(expanded=torch.randn(3).expand(2, 3), conjugate=conjugate)

    model, other = build(), build()
    other.conjugate = other.conjugate.resolve_conj()
    ebbtide.save(tmp_path, model)
    ebbtide.load(tmp_path, other)
    assert is_same(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(tmp_path, monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(_checkpoint, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(_checkpoint.tqdm, "monitor_interval", 0)
    model = Awkward(0)
    ebbtide.save(tmp_path, model)
    ebbtide.load(tmp_path, model)
    for title in "Saving", "Checking", "Loading":
        assert (title in screen.getvalue()) == is_terminal


def test_a_stored_checkpoint_of_version_1_loads():
    """Every later release must read these files as they are."""
    model = Awkward(1)
    optimizer = torch.optim.AdamW(model.parameters())
    ebbtide.load(Path(__file__).parent / "data" / "checkpoint-v1", model, optimizer)
    assert torch.equal(model.mix, torch.arange(16.0).view(4, 4))
    assert torch.equal(model.head.weight, torch.full((7, 4), 0.25))
    assert is_same(model.notes, {"range": (0, float("inf")), 3: [b"x", torch.tensor([1, 2])]})
    assert torch.equal(optimizer.state[model.mix]["exp_avg"], -torch.arange(16.0).view(4, 4))
    assert optimizer.state[model.mix]["step"] == 2
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.75)
