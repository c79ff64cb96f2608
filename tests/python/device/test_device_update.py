"""AdamW's kernels for lists of tensors."""

import ebbtide
import pytest
import torch
from ebbtide._device import arithmetic
from gpu_cases import state_of
from gpu_training import assert_same_tensors, open_session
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


@pytest.mark.parametrize("device_memory", [None, 1 << 20, 64 << 20])
def test_batches_change_no_bit(device_memory):
    assert_same_tensors(trained(device_memory), trained(one_by_one=True))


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
