"""A policy's second run of a module starts where the first did, and leaves no trace."""

import contextlib
import copy
import itertools
import pickle
import random
import threading
import types
import weakref

import ebbtide
import numpy as np
import pytest
import ranks
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from ebbtide._hooks.recompute import fingerprint, snapshot
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from training import assert_same_tensors

POLICY = ebbtide.Policy(recompute_layers="all", recompute_modules=["mlp"])
WIDTH, ROWS = 8, 6
#: What each `Mlp` run made, outside anything that a second run puts back.
HIDDEN = []


class Mlp(nn.Module):
    def __init__(self, middle=None, **attributes):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.middle = middle
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        hidden = self.up(x)
        HIDDEN.append(weakref.ref(torch.func.debug_unwrap(hidden).untyped_storage()))
        if self.middle is not None:
            is_module = isinstance(self.middle, nn.Module)
            hidden = self.middle(hidden) if is_module else self.middle(self, hidden)
        return self.down(hidden.sin())


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def forward(self, x):
        return x + self.mlp(x)


def loss_of(model):
    return model(torch.randn(ROWS, WIDTH)).square().sum()


def twice_then_backward(model):
    loss = loss_of(model) + loss_of(model)
    loss.backward(retain_graph=True)
    loss.backward()


def outcome(make_mlp, run, *, policy, block=Block):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    model = nn.Sequential(block(make_mlp()), block(make_mlp()))
    HIDDEN.clear()
    with ebbtide.Session("100%") if policy else contextlib.nullcontext() as session:
        if session:
            session.attach(model, policy=policy)
        values = [run(model), run(model)]  # the second shows what the first left behind
    values += [torch.rand(()).item(), random.random(), np.random.rand()]
    gradients = {f"{n}.grad": w.grad for n, w in model.named_parameters() if w.grad is not None}
    return values, model.state_dict() | gradients, len(HIDDEN)


def assert_same(make_mlp=Mlp, run=twice_then_backward, *, recomputes=True, **options):
    wanted_values, wanted, plain_runs = outcome(make_mlp, run, policy=None, **options)
    values, got, runs = outcome(make_mlp, run, policy=POLICY, **options)
    assert values == wanted_values
    assert_same_tensors(got, wanted)
    assert (runs > plain_runs) == recomputes


@pytest.fixture(autouse=True)
def _no_other_thread(monkeypatch):
    """Earlier tests leave idle ones behind, such as tqdm's."""
    monkeypatch.setattr(snapshot, "threading", types.SimpleNamespace(active_count=lambda: 1))


def counting(self, hidden):
    self.calls += 1
    self.notes["seen"].append(self.calls)
    self.box.total += len(self.notes["seen"])
    self.array += 1
    return hidden * (self.calls + self.box.total + self.array.item())


class Averaging(nn.Module):
    def __init__(self, count, update):
        super().__init__()
        self.register_buffer("mean", torch.zeros(count))
        self.update = update

    def forward(self, hidden):
        self.update(self, hidden.detach().mean())
        return hidden + self.mean[-1]


def rebind(self, value):
    self.mean = self.mean + value


def rebind_data(self, value):
    self.mean.data = self.mean + value


def decaying(self, hidden):
    self.down.weight.data.mul_(0.9)
    return hidden


def drawing(self, hidden):
    shared = random.random() + np.random.rand() + torch.rand(())
    own = self.python.random() + self.numpy.random() + torch.rand((), generator=self.torch)
    return hidden * (shared + own)


class Weighting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return hidden * weight

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight = ctx.saved_tensors
        return gradient * weight * weight.gain, (gradient * hidden).sum(0)


def with_an_attribute():
    mlp = Mlp(lambda self, hidden: Weighting.apply(hidden, self.up.bias))
    mlp.up.bias.gain = 3
    return mlp


def selectively(_, hidden):
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.cos.default])

    return checkpoint(lambda x: x.cos().exp(), hidden, use_reentrant=False, context_fn=contexts)


def square():
    return nn.Linear(2 * WIDTH, 2 * WIDTH)


STATEFUL = {
    "batch norm": lambda: Mlp(nn.BatchNorm1d(2 * WIDTH, momentum=None)),
    "spectral norm": lambda: Mlp(nn.utils.parametrizations.spectral_norm(square())),
    "spectral norm by a hook": lambda: Mlp(nn.utils.spectral_norm(square())),
    "observer": lambda: Mlp(torch.ao.quantization.FakeQuantize()),
    "rebound buffer": lambda: Mlp(Averaging(1, rebind)),
    "rebound data": lambda: Mlp(Averaging(1, rebind_data)),
    "large buffer": lambda: Mlp(Averaging(1 << 14, lambda self, mean: self.mean.data.add_(mean))),
    "weight": lambda: Mlp(decaying),
    "attributes": lambda: Mlp(
        counting, calls=0, notes={"seen": []}, box=types.SimpleNamespace(total=0), array=np.zeros(1)
    ),
    "generators": lambda: Mlp(
        drawing, python=random.Random(1), numpy=np.random.default_rng(1), torch=torch.Generator()
    ),
    "noise": lambda: Mlp(nn.Sequential(nn.RReLU(), nn.Dropout())),
    "workspace": lambda: Mlp(
        lambda self, hidden: self.lstm(hidden)[0], lstm=nn.LSTM(2 * WIDTH, 2 * WIDTH)
    ),
    "backward inside": lambda: Mlp(
        lambda _, hidden: torch.autograd.grad(hidden.cos().sum(), hidden, create_graph=True)[0]
    ),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_state_changes_once_and_both_runs_see_the_same(kind):
    assert_same(STATEFUL[kind])


@pytest.mark.parametrize(
    "make_mlp",
    [
        with_an_attribute,
        lambda: Mlp(selectively),
        lambda: Mlp(lambda _, hidden: torch.func.grad(lambda x: x.cos().sum())(hidden)),
    ],
    ids=["attribute", "selective checkpoint", "func.grad"],
)
def test_what_hooks_would_disturb_works_inside(make_mlp):
    assert_same(make_mlp, lambda model: loss_of(model).backward())


class Restoring(nn.Linear):
    """Has other numbers in a large weight until after the last operator that saves."""

    def __init__(self, in_place):
        super().__init__(WIDTH, 1 << 11)
        self.in_place = in_place

    def forward(self, x):
        HIDDEN.append(None)
        real = self.weight.data
        self.weight.data = real.neg_() if self.in_place else -real
        y = super().forward(x).sin()[:, :WIDTH]
        self.weight.data = real.neg_() if self.in_place else real
        return y


@pytest.mark.parametrize("in_place", [False, True])
def test_a_second_run_gets_as_far_as_to_restore_its_weight(in_place):
    assert_same(lambda: Restoring(in_place))


def test_experts_count_and_log_once():
    def make_mlp():
        options = {
            "balance_loss_coefficient": 0.1,
            "use_expert_bias": True,
            "score_function": "sigmoid",
        }
        return Mlp(ebbtide.moe.MoELayer(2 * WIDTH, 8, 4, 2, **options))

    def run(model):
        loss, layer = loss_of(model), model[0].mlp.middle
        layer.update_expert_bias(torch.tensor([9, 0, 0, 0]), rate=1.0)
        loss.backward()
        return layer.take_counts().tolist()

    assert_same(make_mlp, run)


@contextlib.contextmanager
def evaluating(model):
    model.eval()
    yield
    model.train()


@contextlib.contextmanager
def frozen(model):
    model[1].mlp.up.requires_grad_(False)
    yield
    model.requires_grad_(True)


def adding_one(module, inputs, output):
    return output + 1


CONDITIONS = {
    "eval": evaluating,
    "frozen": frozen,
    "autocast": lambda _: torch.autocast("cpu"),
    "hook": lambda model: model[0].mlp.up.register_forward_hook(adding_one),
    "global hook": lambda _: register_module_forward_hook(adding_one),
}


@pytest.mark.parametrize("kind", CONDITIONS)
@pytest.mark.parametrize("during", ["forward", "backward"])
def test_a_condition_that_holds_for_one_pass_only(kind, during):
    def run(model):
        def condition(name):
            return CONDITIONS[kind](model) if name == during else contextlib.nullcontext()

        with condition("forward"):
            loss = loss_of(model)
        with condition("backward"):
            loss.backward()

    recomputes = (kind, during) != ("global hook", "forward")
    assert_same(lambda: Mlp(nn.Dropout()), run, recomputes=recomputes)


def test_weights_of_a_functional_call():
    def run(model):
        weights = {name: 2 * weight for name, weight in model.named_parameters()}
        torch.func.functional_call(model, weights, torch.randn(ROWS, WIDTH)).sum().backward()

    assert_same(run=run)


def test_hooks_fire_once():
    def run(model):
        seen = []
        with (
            model[0].mlp.up.register_forward_hook(lambda *_: seen.append("inside")),
            model[1].mlp.register_forward_pre_hook(lambda *_: seen.append("around")),
        ):
            loss_of(model).backward()
        return seen

    assert_same(run=run)


class Doubling(ModelHook):
    def post_forward(self, module, output):
        return 2 * output


def patched(mlp):
    mlp.forward = types.MethodType(lambda self, x: Mlp.forward(self, x.cos()), mlp)
    return mlp


@pytest.mark.parametrize("patch", [patched, lambda mlp: add_hook_to_module(mlp, Doubling())])
def test_a_forward_on_the_instance_runs_and_stays(patch):
    def run(model):
        forwards = [model[0].mlp.forward, patch(model[1].mlp).forward]
        twice_then_backward(model)
        return [
            block.mlp.forward is forward for block, forward in zip(model, forwards, strict=True)
        ]

    assert_same(lambda: patch(Mlp()), run)


def test_copies_and_later_policies_see_the_plain_model():
    model = nn.Sequential(Block(Mlp()), Block(Mlp()))
    with ebbtide.Session("100%") as session:
        for policy, runs in [(POLICY, 4), (POLICY, 4), (None, 2), (POLICY, 4)]:
            session.attach(model, policy=policy)
            HIDDEN.clear()
            loss_of(model).backward()
            assert len(HIDDEN) == runs
        assert b"ebbtide" not in pickle.dumps(model)
        assert "forward" not in vars(copy.deepcopy(model)[0].mlp)
        late = loss_of(model)
    late.backward()
    assert "forward" not in vars(model[0].mlp)


def test_activations_are_freed_after_each_run():
    def run(model):
        loss = loss_of(model)
        assert not any(storage() for storage in HIDDEN)
        loss.backward(retain_graph=True)
        assert not any(storage() for storage in HIDDEN)

    outcome(Mlp, run, policy=POLICY)


@pytest.mark.parametrize("with_backward", [False, True])
def test_a_result_that_a_module_keeps_holds_no_earlier_one(with_backward):
    results = []

    def keeping(self, hidden):
        result = hidden.exp().sum()
        self.last = [result] if with_backward else result
        results.append(weakref.ref(result))
        return hidden

    def run(model):
        for _ in range(3):
            loss = loss_of(model)
            if with_backward:
                loss.backward()
        assert results[0]() is None

    outcome(lambda: Mlp(keeping), run, policy=POLICY)


class Nested(Mlp):
    def forward(self, pair, *, options, log):
        log.append(len(log))
        assert pair[0] is options["same"]
        return super().forward(pair[0] * pair[1]) * len(log)


class NestedBlock(Block):
    def forward(self, x):
        log = []
        return self.mlp((x, x.cos()), options={"same": x}, log=log) + len(log)


class AddingInPlace(Block):
    def forward(self, x):
        x = x.clone()
        x += self.mlp(x)
        return x


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(self.mlp, x, use_reentrant=False)


def test_nested_keyword_and_mutable_arguments():
    assert_same(Nested, block=NestedBlock)


def test_an_input_that_changes_afterwards():
    def run(model):
        with torch.autocast("cpu"):  # so that autograd saves a cast, and not the input
            loss = loss_of(model)
        loss.backward()

    assert_same(run=run, block=AddingInPlace)


def test_inside_a_checkpoint_there_is_no_third_run():
    assert_same(block=Checkpointed, recomputes=False)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_cache_of_keys_and_values_grows_once():
    def run(policy):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=8)
        model, tokens = transformers.LlamaForCausalLM(config), torch.randint(8, (1, 4))
        with ebbtide.Session("100%") as session:
            session.attach(model, policy=policy)
            cache = model(tokens).past_key_values
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                loss = model(tokens, past_key_values=cache, labels=tokens).loss
            loss.backward()
        assert cache.get_seq_length() == 8
        return {name: weight.grad for name, weight in model.named_parameters()}

    policy = ebbtide.Policy(recompute_layers="all", recompute_modules=["self_attn"])
    assert_same_tensors(run(policy), run(None))


class Shifting(Mlp):
    def forward(self, x):
        return super().forward(x.add_(1))


class Copying(Block):
    def forward(self, x):
        return self.mlp(x.clone())


def test_a_call_that_cannot_be_repeated_keeps_its_activations(monkeypatch):
    assert_same(Shifting, block=Copying, recomputes=False)
    counted = lambda self, hidden: hidden * next(self.counter)  # noqa: E731
    assert_same(lambda: Mlp(counted, counter=itertools.count(1)), recomputes=False)
    assert_same(lambda: Mlp(lock=threading.Lock()), recomputes=False)
    monkeypatch.setattr(snapshot.threading, "active_count", lambda: 2)
    assert_same(lambda: Mlp(lambda _, hidden: hidden * random.random()), recomputes=False)


def test_no_grad_and_function_transforms_run_once():
    def run(model):
        x = torch.randn(ROWS, WIDTH)
        torch.vmap(model)(x[None]).sum().backward()
        with torch.no_grad():
            return model(x).tolist()

    assert_same(run=run, recomputes=False)


OUT_OF_SIGHT = {
    "factor": lambda hidden, count: hidden * count,
    "sign": lambda hidden, count: hidden * (-1) ** (count // 3),
    "order": lambda hidden, count: hidden.roll(count, 0),
    "graph": lambda hidden, count: hidden.exp() if count > 2 else hidden,
    "failure": lambda hidden, count: hidden * [1, 1, 1][count],
}


@pytest.mark.parametrize("kind", OUT_OF_SIGHT)
def test_a_second_run_that_differs_raises(kind):
    def middle(_, hidden):
        return OUT_OF_SIGHT[kind](hidden, len(HIDDEN))

    with pytest.raises(ebbtide.Error, match="Mlp, whose second run differs"):
        outcome(lambda: Mlp(middle), lambda model: loss_of(model).backward(), policy=POLICY)


def test_noise_that_only_the_result_shows_raises():
    generator = torch.Generator()

    class Noisy(Mlp):
        def forward(self, x):
            return super().forward(x) * torch.rand(WIDTH, generator=generator)

    with pytest.raises(ebbtide.Error, match="second run differs"):
        outcome(Noisy, twice_then_backward, policy=POLICY)


def test_a_device_is_asked_only_at_the_end_of_backward(monkeypatch):
    monkeypatch.setattr(fingerprint, "_can_wait_for", lambda _: False)
    with pytest.raises(ebbtide.Error, match="second run differs"):
        outcome(
            lambda: Mlp(lambda _, hidden: hidden * len(HIDDEN)),
            lambda model: loss_of(model).backward(),
            policy=POLICY,
        )
    assert len(HIDDEN) == 4


def test_a_saved_tensor_that_changes_in_place_raises_as_with_no_policy():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outcome(lambda: Mlp(lambda _, h: h.exp().add_(1)), twice_then_backward, policy=POLICY)


@ranks.case
@pytest.mark.thorough
def test_sharded_weights_are_recomputed_but_no_rank_opts_out():
    def gradients(policy):
        torch.manual_seed(0)
        model = nn.Sequential(Block(Mlp()), Block(Mlp()))
        for part in (model[0].mlp.up, model[0].mlp.down, *model, model):
            fully_shard(part)
        with ebbtide.Session("100%") as session:
            session.attach(model, policy=policy)
            loss_of(model).backward()
            found = {name: weight.grad.to_local() for name, weight in model.named_parameters()}
            if policy:
                model[0].mlp.up.register_forward_hook(adding_one)
                with pytest.raises(ebbtide.Error, match="the ranks communicate"):
                    loss_of(model)
        return found

    assert_same_tensors(gradients(POLICY), gradients(None))
