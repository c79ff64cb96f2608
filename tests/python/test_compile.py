import ebbtide
import pytest
import torch
from budgets import MIB, is_evicted, tight_session, within_budget
from ebbtide._pager.guard import is_guarded
from torch import nn
from training import LanguageModel, assert_same_tensors, tokens, train, update

# PyTorch's own, as it loads its compiler.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _forget_graphs():
    yield
    torch.compiler.reset()


def in_place(layer, backend):
    layer.compile(backend=backend, fullgraph=True)
    return layer


def wrapped(layer, backend):
    return torch.compile(layer, backend=backend, fullgraph=True)


def by_forward(layer, backend):
    layer.forward = torch.compile(layer.forward, backend=backend, fullgraph=True)
    return layer


def demanding_its_inputs(graph, inputs):
    """A back end whose graphs fail if they would reach a weight as stray access."""
    compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def run(*tensors):
        assert not is_evicted(max(tensors, key=torch.Tensor.numel))
        return compiled(*tensors)

    return run


def eager(layer, backend):
    return layer


def encoder_layer(width):
    return nn.TransformerEncoderLayer(width, 2, 4 * width, dropout=0.0, batch_first=True)


def one_pass(model, step):
    loss = model(tokens(8, 32))
    loss.backward()
    return loss


def trained_within(session, make_model, **options):
    with session:
        torch.manual_seed(0)
        model = make_model()
        optimizer = ebbtide.AdamW(model.parameters(), **options)
        session.attach(model, optimizer)
        losses = []
        for step in range(3):
            with within_budget(session):
                losses.append(one_pass(model, step).item())
                update(model, optimizer)
    return losses, model.state_dict()


def warmed_up(make_model):
    """The run with no session. The compiler's own memory is then part of the process."""
    resident = train(make_model, one_pass)
    train(make_model, one_pass, session=tight_session(1024), steps=1)
    return resident


@pytest.mark.parametrize(
    ("compile_layer", "backend", "options"),
    [
        pytest.param(eager, None, {}, marks=pytest.mark.thorough),
        pytest.param(in_place, "inductor", {}, marks=pytest.mark.thorough),
        pytest.param(wrapped, demanding_its_inputs, {}, marks=pytest.mark.thorough),
        pytest.param(by_forward, demanding_its_inputs, {}, marks=pytest.mark.thorough),
        (in_place, demanding_its_inputs, {"block": encoder_layer}),
    ],
)
def test_compiled_layers_keep_the_budget_of_eager_ones(compile_layer, backend, options):
    def make_model():
        model = LanguageModel(width=256, depth=12, **options)
        model.layers = nn.ModuleList(compile_layer(layer, backend) for layer in model.layers)
        return model

    resident = warmed_up(make_model)
    session = tight_session(32)
    losses, weights = trained_within(session, make_model)
    assert losses == resident.losses
    assert_same_tensors(weights, resident.weights)
    report = session.report()
    assert report.stray_overshoots == 0
    for role in (report.activations, report.parameters, report.optimizer_state):
        assert role.read_bytes > 32 * MIB


def whole_model():
    return in_place(LanguageModel(width=512, depth=4), demanding_its_inputs)


def test_an_unknown_back_end_gets_all_its_weights_or_the_error_points_to_layers():
    resident = warmed_up(whole_model)
    session = tight_session(140)
    losses, weights = trained_within(session, whole_model)
    assert losses == resident.losses
    assert_same_tensors(weights, resident.weights)
    assert session.report().optimizer_state.read_bytes > 100 * MIB

    del weights
    with pytest.raises(ebbtide.BudgetError, match=r"Use memory=.*layer by layer"):
        train(whole_model, one_pass, session=tight_session(32), steps=1)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="no tensor can be guarded")
def test_compiled_layers_are_updated_one_by_one_and_stay_compiled():
    def make_model():
        model = LanguageModel(width=128, depth=2)
        for layer in model.layers:
            layer.compile(backend=counting_backend)
        weights.append(model.layers[1].mlp.up.weight)
        return model

    def counting_backend(graph, inputs):
        return lambda *args: (waited.append(is_guarded(weights[-1])), graph(*args))[1]

    waited, weights = [], []
    resident = train(make_model, one_pass)
    paged = train(make_model, one_pass, session=tight_session(1024), overlap=True)
    assert waited == [False] * 8 + [True, False] * 2
    assert_same_tensors(paged.weights, resident.weights)


def test_a_compiled_training_step_is_right():
    def make_model():
        return LanguageModel(width=128, depth=1)

    steps = {
        "run_pass": torch.compile(one_pass, backend="eager"),
        "run_update": torch.compile(update, backend="eager"),
    }
    resident = train(make_model, **steps, steps=2)
    policy = ebbtide.Policy(optimizer_offload="all")
    paged = train(make_model, **steps, steps=2, session=tight_session(1024), policy=policy)
    assert_same_tensors(paged.weights, resident.weights)
    assert paged.report.optimizer_state.read_bytes > 0


def test_recomputing_inside_a_graph_is_refused():
    model = LanguageModel(depth=2)
    model.layers[0].compile()
    compiled_call = model.layers[0]._compiled_call_impl
    with tight_session(64) as session:
        with pytest.raises(ValueError, match="inside a compiled module"):
            session.attach(model, policy=ebbtide.Policy(recompute_layers=1))
        session.attach(model)
    assert model.layers[0]._compiled_call_impl is compiled_call
