"""Stock optimizers, other keepers of saved tensors and wrapped weights keep a device's budget."""

import ebbtide
import pytest
import torch
from gpu_training import assert_same_as_plain, device, open_session, small_model
from graphs import GRAPHS, Stack, mean_square, quantized
from test_blame import Model
from test_stock_optimizers import OPTIMIZERS
from training import update


def matrices(make):
    return lambda weights, **options: make([w for w in weights if w.ndim == 2], **options)


def update_all(model, optimizer):
    update(model, optimizer)
    model.zero_grad()


def few_tokens(model):
    loss = model(torch.randint(256, (1, 4), device=device()))
    loss.backward()
    return loss


def deep_model():
    return type(small_model())(width=32, depth=16)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.thorough] * (n not in ("SGD", "Adam")))
        for n in OPTIMIZERS
    ],
)
def test_a_stock_optimizer(name):
    options = {"make_optimizer": matrices(OPTIMIZERS[name]), "run_update": update_all, "steps": 2}
    report = assert_same_as_plain(deep_model, few_tokens, share=0.6, **options)
    assert report.overshoots == 0


def run_pass(loss_of, *shape):
    def run(model):
        loss = loss_of(model, torch.randn(*shape).to(device()))
        loss.backward()
        return loss

    return run


@pytest.mark.parametrize("name", [name for name in GRAPHS if name != "save_on_cpu"])
def test_a_graph(name):
    call, loss_of = GRAPHS[name]
    report = assert_same_as_plain(
        lambda: Stack(call, 24), run_pass(loss_of, 512, 16), share=0.6, steps=2
    )
    assert report.activations.to_host_bytes > 0


@pytest.mark.parametrize("moves_itself", [False, True])
def test_wrapped_weights(moves_itself):
    def make_model():
        model = quantized(64, 128)
        return model.to(device()) if moves_itself else model

    def make_optimizer(weights, **options):
        return ebbtide.AdamW([weight for weight in weights if weight.requires_grad], **options)

    def losses(session):
        torch.manual_seed(0)
        model = make_model() if session else make_model().to(device())
        optimizer = make_optimizer(model.parameters())
        if session:
            session.attach(model, optimizer)
        one_pass = run_pass(mean_square, 4, 128)
        return [(one_pass(model).item(), update(model, optimizer)) for _ in range(2)]

    wanted = losses(None)
    with open_session(1 << 20) as session:  # as much as the codes alone
        assert losses(session) == wanted
        assert session.report().device.peak_bytes <= 1 << 20


def test_a_model_that_was_never_attached_stays_on_its_device():
    on_host = torch.nn.Linear(128, 128)
    with open_session(1 << 20):
        on_host(torch.ones(128))
    assert on_host.weight.is_cpu


@pytest.mark.parametrize(
    ("sizes", "rows", "named", "is_batch"),
    [
        ({"vocabulary": 8192}, 4, "embedding.weight", False),
        ({"classes": 1000}, 400, "a result near head", True),
    ],
)
def test_an_error_names_its_cause(sizes, rows, named, is_batch):
    with open_session(2 << 20) as session:
        session.attach(model := Model(**sizes))
        tokens = torch.zeros(rows, dtype=torch.long, device=device())
        with pytest.raises(ebbtide.BudgetError, match=f"The largest: [^,]*{named}") as raised:
            model(tokens).logsumexp(-1).sum().backward()
    assert ("micro-batch" in str(raised.value)) == is_batch
