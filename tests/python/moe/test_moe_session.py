import functools

import ebbtide
import pytest
import torch
from budgets import MIB, tight_session, within_budget
from ebbtide import moe
from torch import nn
from training import assert_same_tensors, train, update


def two_micro_batches(layer, step):
    for _ in range(2):
        loss = layer(torch.randn(96, 256)).square().mean()
        loss.backward()
    return loss


@pytest.mark.parametrize(
    ("memory_level", "overlap"), [(0, False), (1, True)], ids=["level_0", "level_1_overlapped"]
)
def test_a_layer_larger_than_the_budget_trains_within_it(memory_level, overlap):
    """24 MiB of weights, and three times that in gradients and moments, in 12 MiB."""
    make_layer = functools.partial(
        moe.MoELayer, 256, 512, 15, 2, shared_ffn_hidden_size=512, z_loss_coefficient=1e-3
    )
    resident = train(make_layer, two_micro_batches, steps=2, overlap=overlap)

    with tight_session(12) as session:
        torch.manual_seed(0)
        layer = make_layer(memory_level=memory_level)
        optimizer = ebbtide.AdamW(layer.parameters(), lr=1e-3, overlap=overlap)
        session.attach(layer, optimizer)
        losses = []
        with within_budget(session):
            for step in range(2):
                losses.append(two_micro_batches(layer, step).item())
                update(layer, optimizer)
    assert session.report().parameters.peak_disk_bytes > 12 * MIB
    assert losses == resident.losses
    assert_same_tensors(layer.state_dict(), resident.weights)


def test_only_the_chosen_experts_are_read():
    moe.MoELayer(8, 8, 2, 2)(torch.randn(1, 8))
    with tight_session(8) as session:
        layer = moe.MoELayer(256, 512, 32, 2, fix_router=True)
        session.attach(layer)
        before = session.report().parameters.read_bytes
        with torch.no_grad():
            layer(torch.randn(1, 256))
        expert_bytes = 4 * moe.expert_record_size(256, 512)
        read_bytes = session.report().parameters.read_bytes - before
    assert 2 * expert_bytes <= read_bytes < 4 * expert_bytes  # one more may be fetched on a guess


def test_activations_may_be_offloaded():
    def make_model():
        return nn.Sequential(*(moe.MoELayer(256, 128, 2, 2) for _ in range(3)))

    resident = train(make_model, two_micro_batches, steps=2)
    policy = ebbtide.Policy(swap_layers="all", moe_memory_layers=1)
    paged = train(make_model, two_micro_batches, steps=2, session=tight_session(64), policy=policy)
    assert paged.report.activations.written_bytes > 0
    assert_same_tensors(paged.weights, resident.weights)


@pytest.mark.parametrize(
    ("options", "levels"),
    [
        ({}, [0, 1, 0, 1]),
        ({"moe_memory_level": 0}, [0, 0, 0, 0]),
        ({"moe_memory_level": 1}, [1, 1, 1, 1]),
        ({"moe_memory_level": 1, "moe_memory_layers": 0}, [1, 1, 1, 1]),
        ({"moe_memory_level": 1, "moe_memory_layers": 3}, [1, 1, 1, 0]),
        ({"moe_memory_layers": 2, "chunks": 2}, [1, 0, 1, 0]),
        ({"moe_memory_layers": 2, "noop_layers": [0]}, [1, 0, 0, 0]),
    ],
)
def test_a_policy_sets_the_levels_by_priority(options, levels):
    layers = [moe.MoELayer(4, 4, 2, 2, memory_level=i % 2) for i in range(4)]
    model = nn.ModuleList(nn.Sequential(nn.LayerNorm(4), layer) for layer in layers)
    with ebbtide.Session("80%") as session:
        session.attach(model, policy=ebbtide.Policy(**options))
    assert [layer.memory_level for layer in layers] == levels


def test_a_policy_that_cannot_apply_is_refused():
    with pytest.raises(ValueError, match="must be 0 or 1"):
        ebbtide.Policy(moe_memory_level=2)
    with pytest.raises(ValueError, match="the level is 0"):
        ebbtide.Policy(moe_memory_level=0, moe_memory_layers=2)
    with ebbtide.Session("80%") as session, pytest.raises(ValueError, match="MoELayer"):
        session.attach(nn.Linear(2, 2), policy=ebbtide.Policy(moe_memory_level=1))
