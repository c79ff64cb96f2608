"""What a session reserves on the device and pins in RAM, and what it reports of both."""

import os
import random
from pathlib import Path
from unittest import mock

import ebbtide
import torch
from ebbtide._device import tier
from gpu_training import MEMORY, device
from registry import case, raises
from torch import nn

MIB = 1 << 20


def open_session(device_memory, memory=MEMORY, *, pinned_bytes=0, **options):
    """With segments of the usual size, since these tensors are not scaled down."""
    with mock.patch.multiple(tier, SEGMENT_BYTES=0, PINNED_BYTES=pinned_bytes):
        return ebbtide.Session(memory, device_memory=device_memory, **options)


def linear_layers(count, width=512, kind=nn.Sequential):
    return kind(*(nn.Linear(width, width) for _ in range(count)))


def attached(session, model):
    optimizer = ebbtide.AdamW(model.parameters())
    session.attach(model, optimizer)
    return model, optimizer


def step(model, optimizer, *shape):
    model(torch.ones(shape, device=device())).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def allocated_with_workspaces():
    """cuBLAS keeps one for forward and one for backward."""
    nn.Linear(8, 8, device=device())(torch.ones(8, 8, device=device())).sum().backward()
    return torch.cuda.memory_allocated()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@case()
def the_report_says_that_a_step_was_planned():
    with open_session(allocated_with_workspaces() + 16 * MIB) as session:
        trained = attached(session, linear_layers(6))
        for _ in range(2):
            step(*trained, 4, 512)
        assert session.report().planned
        assert "could not be planned" not in str(session.report())


class Hungry(nn.Sequential):
    def forward(self, x):
        table = b"x" * (400 * MIB)  # held across the hooks of all layers
        return super().forward(x) + table[0]


@case()
def ram_that_a_forward_takes_counts_against_memory():
    device_bytes = allocated_with_workspaces() + 128 * MIB
    budget_bytes = resident_bytes() + 300 * MIB
    with open_session(device_bytes, budget_bytes) as session:
        trained = attached(session, linear_layers(2, kind=Hungry))
        with raises(ebbtide.BudgetError, "Use memory="):
            step(*trained, 4, 512)
        report = session.report()
        assert min(report.peak_bytes, report.needed_bytes) > budget_bytes, report


@case()
def changing_lengths_pin_no_more_than_the_longest():
    lengths = random.Random(0)
    with open_session(torch.cuda.memory_allocated() + 32 * MIB) as session:
        trained = attached(session, nn.Sequential(nn.PReLU(), *(nn.ReLU() for _ in range(48))))
        step(*trained, 1 << 14, 16)
        longest_bytes = session.report().device.pinned_bytes
        for _ in range(12):
            step(*trained, lengths.randint(3 << 12, 1 << 14), 16)
        assert 0 < session.report().device.peak_pinned_bytes <= 1.15 * longest_bytes
