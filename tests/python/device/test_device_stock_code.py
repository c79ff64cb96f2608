"""The programs of test_stock_code.py, on a device that everything leaves between two phases."""

import ebbtide
import pytest
import torch
from checkpoint_helpers import is_same
from ebbtide._device.memory import DeviceMemory
from fault_helpers import EVERYTHING
from gpu_training import open_session
from test_stock_code import AROUND, LAYERS, WIDTH, Layer, differentiate, plainly
from torch import nn
from torch.utils._pytree import tree_map_only

BUDGET_BYTES = 128 << 20
PROGRAMS = {name: (compute, differentiate) for name, compute in LAYERS.items()} | {
    name: (plainly, work) for name, work in AROUND.items()
}


@pytest.fixture(autouse=True)
def _emptying(monkeypatch):
    def then_emptying(stock):
        def call(memory, *arguments, **options):
            stock(memory, *arguments, **options)
            memory.expect_unmovable(BUDGET_BYTES)

        return call

    for name in ("begin", "end_step", "vacate"):
        monkeypatch.setattr(DeviceMemory, name, then_emptying(getattr(DeviceMemory, name)))


def run(compute, work, session=None):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = nn.Sequential(Layer(compute), Layer(compute))
        x = torch.randn(WIDTH, WIDTH, requires_grad=True)
    if session:
        session.attach(model, policy=EVERYTHING)
    seen = [work(model, x), *([t, t.grad, vars(t)] for t in (x, *model.parameters()))]
    return tree_map_only(torch.Tensor, lambda t: t.detach().cpu(), seen)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.thorough] if "export" in n else []) for n in PROGRAMS],
)
def test_a_session_changes_no_bit(name):
    wanted = run(*PROGRAMS[name])
    with open_session(BUDGET_BYTES) as session:
        assert is_same(run(*PROGRAMS[name], session), wanted)
        assert session.report().device.parameters.to_host_bytes > 0


def test_a_swap_takes_a_waiting_update_along_and_the_new_weight_is_paged():
    def swap(session):
        torch.manual_seed(0)
        model = Layer(plainly).cuda()
        optimizer = ebbtide.AdamW(model.parameters(), overlap=True)
        if session:
            session.attach(model, optimizer)
        other = nn.Parameter(torch.ones_like(model.weight))
        for _ in range(2):
            differentiate(model, torch.ones(1, WIDTH, device="cuda"))
            optimizer.step()
            torch.utils.swap_tensors(model.weight, other)
        assert not session or type(other) is not nn.Parameter
        return [model.weight.detach().cpu(), other.detach().cpu()]

    wanted = swap(None)
    with open_session(BUDGET_BYTES) as session:
        assert is_same(swap(session), wanted)
