"""A random training loop gives the same bits on a device under a session as with none, and
PyTorch never reserves more than the budget.

`DIFFERENTIAL_SEEDS` chooses seeds as it does for test_differential.py.
"""

import contextlib
import gc

import ebbtide
import pytest
import random_models
import torch
from ebbtide._device import memory
from ebbtide._hooks.recompute import planned
from gpu_training import open_session
from random_loops import Loop
from test_differential import IS_CHOSEN, SEEDS
from torch import nn

#: A smaller budget would cap only what is allocated, so a tensor takes up this much of it.
BALLAST_MIB = 160
BUDGETS_MIB = [BALLAST_MIB + room for room in (64, 80, 96, 128, 192)]


def run_in_little_room(seed, folder):
    """A budget that is refused gives way to the next."""
    for budget_mib in BUDGETS_MIB:
        gc.collect()
        torch.cuda.empty_cache()
        with contextlib.suppress(ebbtide.BudgetError), open_session(budget_mib << 20) as session:
            _ballast = torch.empty(BALLAST_MIB << 20, dtype=torch.uint8, device="cuda")
            return Loop(seed, folder, session, "cuda").run(), session.report().device
    pytest.fail(f"even {budget_mib} MiB was refused")


@pytest.mark.parametrize(
    "seed",
    [pytest.param(s, marks=[] if IS_CHOSEN or s == 0 else pytest.mark.thorough) for s in SEEDS],
)
def test_a_session_changes_no_bit(seed, disk_folder, monkeypatch):
    def recurrent(_):
        """The rig cannot run a GRU, whose cell is a kernel that only CUDA has."""
        return nn.RNN(random_models.WIDTH, random_models.WIDTH, batch_first=True)

    monkeypatch.setitem(random_models.BODIES, "recurrent", recurrent)
    monkeypatch.setattr(memory, "SEGMENT_BYTES", 0)
    monkeypatch.setattr(planned, "_time_ns", lambda work, _: work() is None)
    wanted = Loop(seed, disk_folder, device="cuda").run()
    got, report = run_in_little_room(seed, disk_folder)
    for (event, seen), (_, seen_with_no_session) in zip(got, wanted, strict=True):
        assert seen == seen_with_no_session, f"{event} differs first, of {list(dict(wanted))}"
    assert report.to_host_bytes > 0
    assert BALLAST_MIB << 20 < report.peak_reserved_bytes <= report.budget_bytes
