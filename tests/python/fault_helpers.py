"""A small job that pages, and ways to break what is under it."""

import contextlib
import copy
import os
import resource
from pathlib import Path

import ebbtide
import torch
from budgets import MIB, swap_descriptors
from torch import nn

#: Moves every activation and all optimizer state, however ample the budget.
EVERYTHING = ebbtide.Policy(swap_layers="all", optimizer_offload="all")


class Job:
    """A model, its optimizer, and steps that depend on nothing but their number."""

    def __init__(self, session=None, *, width=96, depth=2, policy=None, **options):
        torch.manual_seed(0)
        layers = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
        self.model = nn.Sequential(*layers)
        self.model[0][0].bias.data = torch.zeros(2 * width)[::2]  # is updated through a copy
        self.optimizer = ebbtide.AdamW(self.model.parameters(), **options)
        self.width = width
        if session:
            session.attach(self.model, self.optimizer, policy=policy)

    def differentiate(self, step, rows=96):
        self.optimizer.zero_grad()
        batch = torch.randn(rows, self.width, generator=torch.Generator().manual_seed(step))
        self.model(batch).square().mean().backward()
        self.optimizer.clip_grad_norm_(1e-6)  # which always scales

    def train(self, steps):
        for step in steps:
            self.differentiate(step)
            self.optimizer.step()
        return self

    def steps_taken(self):
        states = self.optimizer.state_dict()["state"].values()
        (count,) = {int(state.get("step", 0)) for state in states} or {0}
        return count

    def is_refused(self, words):
        """Whether a step is, with these words. There must be no gradients."""
        try:
            self.optimizer.step()
        except ebbtide.Error as error:
            if words in str(error):
                return True
            raise
        return False

    def save(self, path):
        ebbtide.save(path, self.model, self.optimizer)

    def load(self, path):
        ebbtide.load(path, self.model, self.optimizer)
        return self

    def state(self):
        return copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()])


def descriptor_count():
    return len(list(Path("/proc/self/fd").iterdir()))


@contextlib.contextmanager
def files_limited_to(size_bytes):
    """A full disk, for this process alone."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def damage_swap_space(folder):
    descriptor = os.open(swap_descriptors(folder)[0], os.O_WRONLY)
    for offset in range(100, os.fstat(descriptor).st_size, 2 * MIB):
        os.pwrite(descriptor, b"damage", offset)
    os.fsync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(descriptor)
