"""Whatever keeps a tensor for backward, and whatever a weight is, the budget holds."""

import ebbtide
import pytest
import torch
from budgets import MIB, is_evicted, tight_session, within_budget
from graphs import GRAPHS, Stack, by_keyword, mean_square, quantized, selectively
from torch import nn
from torch.autograd.graph import save_on_cpu
from training import assert_same_tensors


def gradients(model, loss_of, x):
    loss_of(model, x.clone()).backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_keeps_the_budget(name):
    """Each of its 96 layers keeps at least 256 KiB, in 12 MiB."""
    call, loss_of = GRAPHS[name]
    model, x = Stack(call, depth=96), torch.randn(8192, 16)
    wanted = gradients(model, loss_of, x)
    with tight_session(12) as session:
        session.attach(model)
        with within_budget(session):
            assert_same_tensors(gradients(model, loss_of, x), wanted)
    assert session.report().activations.written_bytes > 12 * MIB


def test_a_change_after_saving_shows_as_with_no_session():
    """Under a user's hooks, and to a keyword, PyTorch checks no version."""

    def run():
        torch.manual_seed(0)
        model, x = Stack(by_keyword, depth=1), torch.randn(1024, 16)
        with save_on_cpu():
            loss = model(x).sum() + model.layers[0](x).sum()
        x.mul_(2)
        return torch.autograd.grad(loss, model.layers[0][0].weight)[0]

    wanted = run()
    with ebbtide.Session("100%"):
        assert torch.equal(run(), wanted)


def test_selective_checkpointing_still_refuses_a_changed_result():
    model = Stack(selectively, depth=1)
    model.layers[0][1] = nn.ReLU(inplace=True)
    with ebbtide.Session("100%"), pytest.raises(RuntimeError, match="has been mutated"):
        model(torch.randn(1024, 16)).sum().backward()


@pytest.mark.parametrize("is_attached", [True, False], ids=["attached", "never_attached"])
def test_wrapped_weights_from_before_the_session_are_paged(is_attached):
    torch.manual_seed(0)
    model, x = quantized(96, 512), torch.randn(4, 512)
    wanted = gradients(model, mean_square, x)
    with tight_session(-12) as session:  # for 24 MiB of codes that the process holds already
        if is_attached:
            session.attach(model)
        gradients(model, mean_square, x)
        with within_budget(session):
            assert_same_tensors(gradients(model, mean_square, x), wanted)
        weights = session.report().parameters
        assert weights.resident_bytes + weights.disk_bytes >= 24 * MIB
        assert any(is_evicted(layer.weight.codes) for layer in model[1:-1])


def test_a_mapped_model_that_was_never_attached_is_paged(tmp_path):
    def build():
        return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(12)))

    original, x = build(), torch.randn(4, 1024)
    torch.save(original.state_dict(), tmp_path / "weights.pt")
    wanted = original(x).detach()
    with torch.device("meta"):
        reference = build()
    with tight_session(20) as session, torch.no_grad():
        reference.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
        with within_budget(session):
            assert torch.equal(reference(x), wanted)
