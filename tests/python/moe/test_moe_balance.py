import math
from unittest import mock

import pytest
import torch
from ebbtide import moe
from ebbtide.moe import megatron, mindspeed
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter


@pytest.mark.parametrize(
    ("score_function", "topk"), [("softmax", 2), ("sigmoid", 2), ("sigmoid", 1)]
)
def test_balance_loss_follows_its_formula(score_function, topk):
    torch.manual_seed(0)
    logits = torch.randn(11, 5, requires_grad=True)
    routing = moe.route(logits, topk, score_function=score_function, capacity_factor=0.5)
    wanted = 0
    for row in logits.double():
        scores = row.exp() if score_function == "softmax" else 1 / (1 + (-row).exp())
        scores = scores / scores.sum() if topk > 1 else scores
        wanted += 0.3 * 5 / (11 * 11 * topk) * sum(scores[e] for e in routing.indices.flatten())
    got = moe.balance_loss(logits, routing, coefficient=0.3)
    torch.testing.assert_close(got, wanted.float())
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (got, wanted)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_even_routing_gives_the_coefficient(dtype):
    logits = torch.randn(4096, 8).to(dtype)
    loss = moe.balance_loss(logits, moe.route(logits, 2, fix_router=True), coefficient=0.01)
    torch.testing.assert_close(loss, torch.tensor(0.01))


def test_z_loss():
    logits = torch.tensor([[0.0, 0.0], [300.0, -300.0]], dtype=torch.float16)
    assert moe.z_loss(logits, coefficient=2).item() == pytest.approx(math.log(2) ** 2 + 300**2)


def test_no_tokens_give_zero_losses_and_a_gradient():
    logits = torch.zeros(0, 4, requires_grad=True)
    for loss in moe.z_loss(logits), moe.balance_loss(logits, moe.route(logits, 2)):
        assert loss == 0
        assert torch.autograd.grad(loss, logits)[0].shape == (0, 4)


def test_bias_moves_toward_the_mean_of_each_layer():
    bias, big = torch.zeros(2, 3), 2**40
    moe.update_expert_bias(bias, torch.tensor([[9, 1, 5], [big, big + 1, big]]))
    assert torch.equal(bias, torch.tensor([[-1, 1, 0], [1, -1, 1]]) * 1e-3)
    with pytest.raises(TypeError, match="rounds the updates away"):
        moe.update_expert_bias(bias.bfloat16(), bias)
    with pytest.raises(ValueError, match="counts"):
        moe.update_expert_bias(bias, bias[0])


def test_tracker_writes_to_tensorboard_and_clears(tmp_path):
    tracker = moe.LossTracker(3, noop_layers=[1])
    for layer, loss in (0, 1.0), (2, 2.0), (0, 3.0), (2, 6.0):
        tracker.add("z_loss", torch.tensor(loss, requires_grad=True), layer=layer)
    with SummaryWriter(tmp_path) as writer:
        assert tracker.report(7, scale=0.5, writer=writer, per_layer=True) == {"z_loss": 3.0}
        tracker.report(8, writer=writer)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert {
        tag: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    } == {
        "z_loss": [(7, 3.0), (8, 0.0)],
        "moe/z_loss_layer_0": [(7, 2.0)],
        "moe/z_loss_layer_1": [(7, 0.0)],
        "moe/z_loss_layer_2": [(7, 4.0)],
    }


def test_tracker_refuses_unknown_layers():
    with pytest.raises(ValueError, match="layer -1"):
        moe.LossTracker(2).add("z_loss", torch.tensor(1.0), layer=-1)
    with pytest.raises(ValueError, match="layer 2"):
        moe.LossTracker(2, noop_layers=[2])


@pytest.fixture
def _fresh_tracker():
    yield
    megatron.tracker.__init__(0)


@pytest.mark.usefixtures("_fresh_tracker")
@pytest.mark.parametrize("module", [megatron, mindspeed])
def test_drop_ins_report_without_a_tensorboard_writer(module):
    totals, logger = {"z_loss": torch.tensor(10.0)}, mock.Mock()
    module.save_to_aux_losses_tracker("z_loss", torch.tensor(5.0), 1, 2)
    module.clear_aux_losses_tracker()
    module.save_to_aux_losses_tracker("z_loss", torch.tensor(8.0), 2, 2)
    module.save_to_aux_losses_tracker("z_loss", torch.tensor(8.0), None, 2)
    module.track_moe_metrics(0.5, 3, None, logger, totals, True)
    assert totals["z_loss"].item() == 12
    logger.log.assert_called_once_with(
        {"z_loss": 2, "moe/z_loss_layer_0": 0, "moe/z_loss_layer_1": 4}, 3
    )


@pytest.mark.usefixtures("_fresh_tracker")
@pytest.mark.parametrize(
    ("options", "mean"),
    [
        ({}, 3),
        ({"moe_layer_freq": 2}, 6),
        ({"moe_layer_freq": [1, 1, 1, 0]}, 4),
        ({"moe_layer_freq": 4, "mtp_num_layers": 2}, 4),
        ({"num_moe_layers": 1}, 12),
    ],
)
def test_megatron_leaves_dense_layers_out(options, mean):
    totals, names = {}, ["aux_loss", "z_loss", "load"]
    for name in ("aux_loss", "load", "untracked_loss"):
        megatron.save_to_aux_losses_tracker(name, torch.tensor(12.0), 1, 4)
    text = megatron.track_moe_metrics(1, 0, None, None, totals, False, True, names, 4, **options)
    assert totals == {"aux_loss": mean, "z_loss": 0}
    assert text == f" load: {mean}.00 |"
