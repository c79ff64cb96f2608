"""What a session reserves on the device and pins in RAM, and what it reports of both."""

import os
import random
from pathlib import Path
from unittest import mock

import ebbtide
import torch
from ebbtide._device import memory as gpu_memory
from ebbtide._device import vendors
from gpu_training import MEMORY, device, gpu
from registry import case, raises
from torch import nn

MIB = 1 << 20


def open_session(device_memory, memory=MEMORY, *, pinned_bytes=0, **options):
    """With segments of the usual size, since these tensors are not scaled down."""
    with mock.patch.multiple(gpu_memory, SEGMENT_BYTES=0, PINNED_BYTES=pinned_bytes):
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
    """With what cuBLAS takes for a forward and a backward pass."""
    gpu.reset_peak_memory_stats()
    nn.Linear(8, 8, device=device())(torch.ones(8, 8, device=device())).sum().backward()
    return gpu.max_memory_allocated()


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
    with open_session(gpu.memory_allocated() + 32 * MIB) as session:
        trained = attached(session, nn.Sequential(nn.PReLU(), *(nn.ReLU() for _ in range(48))))
        step(*trained, 1 << 14, 16)
        longest_bytes = session.report().device.pinned_bytes
        for _ in range(8):
            step(*trained, lengths.randint(3 << 12, 1 << 14), 16)
        assert 0 < session.report().device.peak_pinned_bytes <= 1.15 * longest_bytes


class Repeating(nn.PReLU):
    def forward(self, x):
        x = super().forward(x)
        for _ in range(self.count):
            x = x.relu()
        return x


@case()
def a_plan_for_smaller_tensors_pins_no_more_than_is_needed():
    with open_session(gpu.memory_allocated() + 24 * MIB) as session:
        model, optimizer = attached(session, Repeating())
        pinned_bytes = []
        # The last two save as much, but the plan of one would send all of the other away.
        for model.count, rows in ((2, 1 << 13), (80, 1 << 13), (40, 1 << 14)):
            step(model, optimizer, rows, 16)
            pinned_bytes.append(session.report().device.peak_pinned_bytes)
        assert pinned_bytes[2] <= 1.15 * pinned_bytes[1], pinned_bytes


class Shifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(MIB))

    def forward(self, x):
        return (x + self.weight.mean()).relu_()


@case()
def what_is_reserved_stays_within_the_budget_as_lengths_change():
    gpu.empty_cache()
    budget_bytes = gpu.memory_reserved() + 200 * MIB
    with open_session(budget_bytes) as session:
        model, optimizer = attached(session, nn.Sequential(*(Shifting() for _ in range(10))))
        for share in (1, 0.8, 0.9):
            batch = torch.ones(int(share * 2 * MIB), 1, device=device())
            model(batch).expand(-1, 4).exp().mean().backward()  # large at the end, as logits are
            optimizer.step()
            optimizer.zero_grad()
            assert gpu.memory_reserved() <= budget_bytes
        report = session.report().device
        assert report.peak_bytes <= report.peak_reserved_bytes <= budget_bytes, report


@case()
def a_small_margin_lets_nearly_all_of_the_budget_be_used():
    need_bytes = allocated_with_workspaces() + 16 * 4 * MIB
    with open_session(need_bytes + 6 * MIB, margin="1MiB") as session:
        trained = attached(session, linear_layers(16))
        moved_bytes = []
        for _ in range(5):
            step(*trained, 4, 512)
            moved_bytes.append(session.report().device.to_host_bytes)
        assert moved_bytes[-1] == moved_bytes[-2]


def allocator_settings():
    return gpu.memory._snapshot()["allocator_settings"]


@case(
    "",
    "max_split_size_mb:512",
    "expandable_segments:False",
    applies=vendors.current().uses_expandable_segments,
)
def the_settings_of_the_allocator_are_put_back(chosen):
    configure = torch._C._accelerator_setAllocatorSettings
    at_first = allocator_settings()
    configure("expandable_segments:False")
    configure(chosen)
    try:
        before = allocator_settings()
        with open_session(gpu.memory_reserved() + 256 * MIB):
            assert allocator_settings()["expandable_segments"] == ("expandable" not in chosen)
            assert allocator_settings()["max_split_size"] == before["max_split_size"]
        assert allocator_settings() == before
    finally:
        configure(f"expandable_segments:{at_first['expandable_segments']}")
        configure(at_first["PYTORCH_CUDA_ALLOC_CONF"])
