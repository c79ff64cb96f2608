"""AdamW's kernels for lists of tensors."""

import ebbtide
import pytest
import torch
from ebbtide._device import arithmetic, update
from gpu_cases import state_of
from gpu_training import MEMORY, assert_same_tensors, one_pass, open_session, small_model
from torch import nn

SIZES = [5, 4096, 33, 20_000, 1, 700] * 2


def trained(device_memory=None, *, one_by_one=False, **options):
    """Two types and two learning rates take turns, so that every batch is mixed."""
    torch.manual_seed(0)
    types = [torch.bfloat16] * 3 + [torch.float32]
    model = nn.ParameterList(torch.randn(n).to(types[i % 4]) for i, n in enumerate(SIZES)).cuda()
    with open_session(device_memory) as session:
        groups = [{"params": list(model)[i::2], "lr": 0.01 * (i + 1)} for i in range(2)]
        optimizer = ebbtide.AdamW(groups, **options)
        if session:
            session.attach(model, optimizer)
        for _ in range(3):
            gradients = [torch.randn(len(p)).to(p.dtype).cuda() for p in model]
            for parameter, gradient in zip(model, gradients, strict=True):
                parameter.grad = gradient
                if one_by_one:
                    optimizer.step()
                    optimizer.zero_grad()
            optimizer.step()
            optimizer.zero_grad()
            model[0].data[1:] = model[2].data[:4] = 3
        return state_of(model, optimizer)


@pytest.mark.parametrize("state_bits", [8, 32])
@pytest.mark.parametrize("device_memory", [None, 1 << 20, 64 << 20])
def test_batches_change_no_bit(monkeypatch, device_memory, state_bits):
    wanted = trained(one_by_one=True, state_bits=state_bits)
    monkeypatch.setattr(arithmetic, "_FEW", 1000)
    monkeypatch.setattr(update, "_BATCH_BYTES", 128 << 10)
    assert_same_tensors(trained(device_memory, state_bits=state_bits), wanted)


def in_eight_bits(place, device_memory=None, mode="planned", checkpoint=None):
    """The weight lies at an odd offset. Its first step ends on ties."""
    torch.manual_seed(0)
    start, gradients = torch.randn(20_003).bfloat16(), torch.randn(4, 20_000).bfloat16()
    model = nn.ParameterList([start.to(place)[3:]])
    with open_session(device_memory) as session:
        optimizer = ebbtide.AdamW(model.parameters(), lr=2**-8, weight_decay=0, state_bits=8)
        if session:
            session.attach(model, optimizer, policy=ebbtide.Policy(optimizer_mode=mode))
        for step, gradient in enumerate(gradients):
            model[0].grad = gradient.to(place)
            optimizer.step()
            if step == 1:
                model[0].data[:100] = 0
            if checkpoint:
                ebbtide.save(checkpoint, model, optimizer)
                ebbtide.load(checkpoint, model, optimizer)
        return state_of(model, optimizer)


@pytest.mark.parametrize("mode", ["planned", "host"])
def test_eight_bits_follow_the_cpu_and_pass_through_a_checkpoint(mode, tmp_path):
    got, on_cpu = in_eight_bits("cuda", 1 << 20, mode), in_eight_bits("cpu")
    for name in ("0.master", "0.exp_avg", "0.exp_avg_sq"):
        # A last bit may decide between two codes.
        assert torch.isclose(got[name], on_cpu[name], rtol=1e-4, atol=1e-6).float().mean() > 0.99
    assert_same_tensors(in_eight_bits("cuda", 1 << 20, mode, tmp_path), got)


@pytest.mark.parametrize("device_memory", [None, 64 << 20])
def test_tensors_share_a_launch_unless_they_share_memory(monkeypatch, device_memory):
    batches, real = [], arithmetic.update
    monkeypatch.setattr(arithmetic, "update", lambda batch: real(batches.append(batch) or batch))
    with open_session(device_memory):
        weights = [nn.Parameter(torch.ones(8, device="cuda")) for _ in range(50)]
        weights.append(nn.Parameter(weights[0].data))
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        ebbtide.AdamW(weights).step()
    assert list(map(len, batches)) == [50, 1]
    batches.clear()


def test_the_first_update_keeps_room_for_its_scratch_beside_the_margin():
    budget_bytes = 700 << 10
    with ebbtide.Session(MEMORY, device_memory=budget_bytes, margin="16KiB") as session:
        model = small_model().bfloat16()
        optimizer = ebbtide.AdamW(model.parameters())
        session.attach(model, optimizer)
        one_pass(model)
        optimizer.step()
        report = session.report().device
    assert report.optimizer_state.to_host_bytes > 0
    assert report.peak_bytes <= budget_bytes
