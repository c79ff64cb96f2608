"""An error or an overshoot names what could not move, and its advice fits the cause."""

import re

import ebbtide
import pytest
import torch
from budgets import MIB, tight_session
from torch import nn


class Model(nn.Module):
    def __init__(self, vocabulary=16, classes=16):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 64)
        self.head = nn.Linear(64, classes)

    def forward(self, tokens):
        return self.head(self.embedding(tokens))


def step(model, rows):
    model(torch.zeros(rows, dtype=torch.long)).logsumexp(-1).sum().backward()


def message_of(rows=4, prepare=lambda: None, **sizes):
    step(Model(), 4)
    with tight_session(16) as session:
        model, _kept = Model(**sizes), prepare()
        session.attach(model)
        with pytest.raises(ebbtide.BudgetError, match=r'Use memory="\d+MiB"') as raised:
            step(model, rows)
    return str(raised.value)


def test_a_large_weight():
    message = message_of(vocabulary=1 << 17)
    assert re.search(r"The largest: [^,]*embedding\.weight \(32 MiB\)", message)
    assert "weights must fit" in message
    assert "micro-batch" not in message


def test_large_activations():
    message = message_of(rows=8192, classes=1024)
    assert "The largest: a result near head (32 MiB)" in message
    assert "smaller micro-batch" in message
    assert "chunk_loss" not in message


def test_memory_that_is_no_tensor():
    message = message_of(prepare=lambda: b"x" * (40 * MIB))
    assert re.search(r"of which 4\d[.\d]* MiB came after .* such as a dataset", message)
    assert "micro-batch" not in message


def test_an_overshoot_that_raises_nothing_is_explained_in_the_report():
    step(Model(), 4)
    with tight_session(16) as session:
        step(Model(), 4)
        assert not session.report().overshoot_cause
        passing = b"x" * (40 * MIB)
        session.report()
        del passing
    assert "outside PyTorch's large tensors" in session.report().overshoot_cause
    assert session.report().overshoot_cause in str(session.report())


def test_logits_point_to_the_sliced_loss():
    import transformers

    def build(vocabulary, length):
        config = transformers.GPT2Config(vocab_size=vocabulary, n_embd=8, n_layer=1, n_head=1)
        tokens = torch.zeros(1, length, dtype=torch.long)
        return transformers.GPT2LMHeadModel(config), tokens

    model, tokens = build(16, 4)
    model(tokens, labels=tokens).loss.backward()
    model, tokens = build(16384, 256)
    with tight_session(16), pytest.raises(ebbtide.BudgetError, match=r"lm_head.*chunk_loss"):
        model(tokens, labels=tokens).loss.backward()
