"""Small models on the device, and one loop that trains them with or without a session."""

import contextlib
import functools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import ebbtide
import torch
from ebbtide._device import vendors

sys.path.append(str(Path(__file__).parents[1] / "python"))
from training import VOCABULARY, LanguageModel, update


class Scale(NamedTuple):
    width: int
    depth: int
    rows: int
    length: int


#: Large enough that the workspaces of cuBLAS are a small part of each budget.
FULL = Scale(width=768, depth=12, rows=2, length=512)
TINY = Scale(width=32, depth=4, rows=2, length=32)
scale = FULL

MEMORY = "80%"


#: `torch.cuda`, or its counterpart.
gpu = vendors.current().module


def device():
    return vendors.current().current_device()


def tokens():
    return torch.randint(VOCABULARY, (scale.rows, scale.length), device=device())


def small_model(kind=LanguageModel, **options):
    """On the CPU."""
    return kind(width=scale.width, depth=scale.depth, **options)


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=scale.width,
        intermediate_size=3 * scale.width,
        num_hidden_layers=scale.depth,
        num_attention_heads=max(scale.width // 128, 2),
        num_key_value_heads=2,
        use_cache=False,
        **options,
    )
    return LlamaForCausalLM(config)


def loss_of(model):
    batch = tokens()
    return model(batch, labels=batch).loss if hasattr(model, "config") else model(batch)


def one_pass(model):
    loss = loss_of(model)
    loss.backward()
    return loss


def accumulated(model):
    return one_pass(model) + one_pass(model)


def on_host(tensors):
    """Copies, for comparing."""
    return {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        for name, tensor in tensors.items()
    }


@dataclass
class Run:
    losses: list
    weights: dict
    peak_bytes: int
    report: object


def open_session(device_memory):
    if device_memory is None:
        return contextlib.nullcontext()
    return ebbtide.Session(MEMORY, device_memory=device_memory)


def train(
    make_model=small_model,
    run_pass=one_pass,
    *,
    device_memory=None,
    policy=None,
    make_optimizer=ebbtide.AdamW,
    run_update=update,
    steps=3,
    **options,
):
    """Under a session it is `attach` that moves the model to the device."""
    vendors.current().usage(device())
    with open_session(device_memory) as session:
        torch.manual_seed(0)
        model = make_model() if session else make_model().to(device())
        optimizer = make_optimizer(model.parameters(), lr=1e-3, **options)
        if session:
            session.attach(model, optimizer, policy=policy)
        losses = []
        for _ in range(steps):
            losses.append(run_pass(model).item())
            run_update(model, optimizer)
        weights = on_host(model.state_dict())
        report = session and session.report().device
        peak_bytes = report.peak_bytes if report else vendors.current().usage(device())[1]
    return Run(losses, weights, peak_bytes, report)


@functools.cache
def _plain(scale, *arguments, **options):
    return train(*arguments, **options)


def plain(*arguments, **options):
    """With no session. Cases that ask for the same run share it."""
    return _plain(scale, *arguments, **options)


def assert_same(got, wanted):
    assert got.losses == wanted.losses, (got.losses, wanted.losses)
    assert_same_tensors(got.weights, wanted.weights)


def assert_same_tensors(got, wanted):
    assert got.keys() == wanted.keys()
    for name in wanted:
        assert torch.equal(got[name], wanted[name]), name


def assert_same_as_plain(*arguments, share=0.4, policy=None, overlap=False, **options):
    """Trains within a share of the plain peak, and returns that session's report on the device."""
    wanted = plain(*arguments, **options)
    budget_bytes = int(share * wanted.peak_bytes)
    options |= {"overlap": True} if overlap else {}
    got = train(*arguments, device_memory=budget_bytes, policy=policy, **options)
    assert_same(got, wanted)
    assert got.peak_bytes <= budget_bytes, got.report
    return got.report
