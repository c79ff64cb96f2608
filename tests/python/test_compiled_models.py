"""Models that are compiled as a whole, whose graphs run in steps."""

import contextlib

import ebbtide
import pytest
import torch
import torch.nn.functional as F
from budgets import MIB, tight_session, within_budget
from ebbtide._hooks.graphs.run import Run
from ebbtide._pager.guard import is_guarded
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint
from training import VOCABULARY, LanguageModel, Mlp, assert_same_tensors, train, update

# PyTorch's own, as it loads its compiler.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
thorough = pytest.mark.thorough

WIDTH = 256


@pytest.fixture(autouse=True)
def _forget_graphs():
    yield
    torch.compiler.reset()


def graph_count():
    return counters["stats"]["unique_graphs"]


def pass_on(make_tokens):
    def run_pass(model, step):
        loss = model(make_tokens().view(8, -1))
        loss.backward()
        return loss

    return run_pass


# Inductor's threads race where they add to one row of an embedding's gradient.
distinct_tokens = pass_on(lambda: torch.randperm(VOCABULARY)[:256])
repeated_tokens = pass_on(lambda: torch.randint(4, (256,)))


@pytest.mark.parametrize(
    ("backend", "overlap"),
    [
        ("inductor", True),
        pytest.param("inductor", False, marks=thorough),
        pytest.param("aot_eager", False, marks=thorough),
    ],
)
def test_a_whole_graph_keeps_a_tight_budget_with_the_same_bits(backend, overlap):
    def make_model():
        return torch.compile(LanguageModel(WIDTH, depth=6), backend=backend, fullgraph=True)

    def trained(room_mib, run_pass, **options):
        session = tight_session(room_mib)

        def pass_within_budget(model, step):
            with within_budget(session):
                return run_pass(model, step)

        return train(make_model, pass_within_budget, session=session, overlap=overlap, **options)

    plain = train(make_model, distinct_tokens)
    ample = trained(1024, repeated_tokens)
    compiled_count = graph_count()

    tight = trained(16, distinct_tokens)  # for 18 MiB of weights, and 25 of activations
    assert tight.losses == plain.losses
    assert_same_tensors(tight.weights, plain.weights)
    report = tight.report
    assert report.stray_overshoots == 0
    for role in (report.activations, report.parameters, report.gradients, report.optimizer_state):
        assert role.read_bytes > 16 * MIB

    by_hand = trained(24, repeated_tokens, policy=ebbtide.Policy(optimizer_offload="all"))
    assert_same_tensors(by_hand.weights, ample.weights)
    assert graph_count() == compiled_count


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Mlp(WIDTH) for _ in range(2))
        self.own = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, x):
        for layer in self.layers[:2]:  # a slice, as in transformers, registers them anew
            x = x + self.through(layer, x)
        return self.finish(x).square().mean()

    def through(self, layer, x):
        return layer(x)

    def finish(self, x):
        return x @ self.own


class Checkpointed(Small):
    def through(self, layer, x):
        return checkpoint(layer, x, use_reentrant=False)


class SharedGradient(Small):
    """Backward returns one tensor for two weights."""

    def __init__(self):
        super().__init__()
        self.other = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def finish(self, x):
        return x @ (self.own + self.other)


class Remembering(Small):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(WIDTH, WIDTH))

    def finish(self, x):
        self.total.add_(self.own.detach())
        return x @ (self.own + self.total)


class Broken(Small):
    """Code that is not compiled uses weights before any graph has, and between two graphs."""

    def forward(self, x):
        return super().forward(self.eagerly(x))

    def through(self, layer, x):
        return self.eagerly(layer(x))

    @torch.compiler.disable
    def eagerly(self, x):
        last = self.layers[-1]
        scale = last.down.weight.tolist()[0][0]
        return F.linear(x, last.up.weight)[..., :WIDTH] * scale + self.layers[0](x)


def rows(count=128):
    return torch.randn(count, WIDTH)


def plainly(model, step):
    loss = model(rows())
    loss.backward()
    return loss


def accumulating(model, step):
    return plainly(model, step) + plainly(model, step)


def two_graphs_at_once(model, step):
    loss = model(rows()) + model(rows())
    loss.backward()
    return loss


def backward_twice(model, step):
    with torch._functorch.config.patch(donated_buffer=False):
        loss = model(rows())
        loss.backward(retain_graph=True)
        loss.backward()
    return loss


def evaluating_too(model, step):
    with torch.no_grad():
        before = model(rows())
    return before + plainly(model, step)


def growing(model, step):
    loss = model(rows(128 + 32 * step))
    loss.backward()
    return loss


def with_input_gradient(model, step):
    x = rows().requires_grad_()
    model(x * 2).backward()
    return x.grad.sum()


def inside(context):
    def run_pass(model, step):
        with context():
            loss = model(rows())
        loss.backward()
        return loss

    return run_pass


def checkpointed_whole(model, step):
    loss = checkpoint(model, rows(), use_reentrant=False)
    loss.backward()
    return loss


def update_unclipped(model, optimizer):
    optimizer.step()
    optimizer.zero_grad()


OVERLAP = {"overlap": True}
VARIANTS = {
    "checkpointed": (Checkpointed, plainly, OVERLAP),
    "shared gradient": (SharedGradient, accumulating, {}),
    "buffer": (Remembering, evaluating_too, OVERLAP),
    "graph breaks": (Broken, plainly, OVERLAP),
    "two graphs": (Small, two_graphs_at_once, {"make_optimizer": torch.optim.Adam}),
    "retained": (Small, backward_twice, {}),
    "dynamic": (Small, growing, OVERLAP),
    "input": (Small, with_input_gradient, {"in_backward": True, "run_update": update_unclipped}),
    "autocast": (Small, inside(lambda: torch.autocast("cpu")), OVERLAP),
    "hooks": (Small, inside(torch.autograd.graph.save_on_cpu), OVERLAP),
    "inside a checkpoint": (Small, checkpointed_whole, OVERLAP),
}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=thorough)])
@pytest.mark.parametrize("name", VARIANTS)
def test_any_loop_gives_the_bits_of_no_session(name, backend):
    kind, run_pass, options = VARIANTS[name]

    def make_model():
        return torch.compile(kind(), backend=backend)

    plain = train(make_model, run_pass, **options)
    train(make_model, run_pass, session=tight_session(1024), **options)  # the compiler needs room
    compiled_count = graph_count()
    paged = train(make_model, run_pass, session=tight_session(4, margin_mib=24), **options)
    assert paged.losses == plain.losses
    assert_same_tensors(paged.weights, plain.weights)
    assert paged.report.parameters.read_bytes > 0
    assert graph_count() == compiled_count


def with_alignment_check(monkeypatch):
    """Inductor adds this wrapper by itself only on a GPU."""

    def realign(ran_cudagraphs, graph, inputs_to_check, mutated):
        align = torch._inductor.utils.align_inputs_from_check_idxs
        graph.current_callable = align(graph.current_callable, [0], mutated)

    monkeypatch.setattr("torch._inductor.output_code.maybe_realign_inputs", realign)


def with_calls_in_cpp(monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp_wrapper", True)


@thorough
@pytest.mark.parametrize(
    ("prepare", "runs_in_steps"), [(with_alignment_check, True), (with_calls_in_cpp, False)]
)
def test_inductors_wrappers(prepare, runs_in_steps, monkeypatch):
    prepare(monkeypatch)
    stepped, in_steps = [], Run.in_steps
    monkeypatch.setattr(Run, "in_steps", lambda *args: (stepped.append(1), in_steps(*args))[1])
    test_any_loop_gives_the_bits_of_no_session("checkpointed", "inductor")
    assert bool(stepped) == runs_in_steps


def compiled_small():
    torch.manual_seed(0)
    return torch.compile(Small(), backend="aot_eager")


def test_an_overlapped_update_is_made_inside_the_graph():
    seen = []

    @torch.library.custom_op("ebbtide_tests::peek", mutates_args=())
    def peek(x: torch.Tensor) -> torch.Tensor:
        seen.append(is_guarded(model.layers[-1].up.weight))
        return x.clone()

    peek.register_fake(torch.empty_like)
    peek.register_autograd(lambda _, gradient: gradient)

    class Peeking(Small):
        def through(self, layer, x):
            return layer(peek(x)) if layer is self.layers[0] else peek(layer(x))

    with tight_session(1024) as session:
        model = Peeking()
        optimizer = ebbtide.AdamW(model.parameters(), overlap=True)
        session.attach(model, optimizer)
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        for step in range(2):
            plainly(compiled, step)
            update(model, optimizer)
    assert seen == [False, False, True, False]
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


def test_a_weight_that_changed_since_forward_is_refused():
    with tight_session(1024) as session:
        model = compiled_small()
        session.attach(model)
        loss = model(rows())
        with torch.no_grad():
            model.layers[1].up.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_backward_may_come_after_the_session():
    def gradients(session):
        with session or contextlib.nullcontext():
            model = compiled_small()
            if session:
                session.attach(model)
            loss = model(rows())
        loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    assert_same_tensors(gradients(tight_session(1024)), gradients(None))
