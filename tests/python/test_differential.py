"""A random training loop gives the same bits under a session as with none, within its budget.

`DIFFERENTIAL_SEEDS=0:300 pytest` tries seeds 0 to 299, and `DIFFERENTIAL_SEEDS=17` only that one.
"""

import contextlib
import os

import ebbtide
import pytest
from budgets import DEFAULT_MARGIN_MIB, tight_session, within_budget
from ebbtide._hooks.recompute import planned
from random_loops import SEEDS_PER_DECK, Loop

FIRST, _, END = os.environ.get("DIFFERENTIAL_SEEDS", "0:6").partition(":")
SEEDS = range(int(FIRST), int(END or int(FIRST) + 1))
IS_CHOSEN = "DIFFERENTIAL_SEEDS" in os.environ
ROOMS_MIB = (12, 20, 32, 48)


def run_in_little_room(seed, folder):
    """A budget that is refused gives way to the next."""
    for room_mib in ROOMS_MIB:
        session = tight_session(room_mib, margin_mib=DEFAULT_MARGIN_MIB)
        with contextlib.suppress(ebbtide.BudgetError), session:
            loop = Loop(seed, folder, session)
            with within_budget(session):
                return loop.run(), session.report()
    pytest.fail(f"even {room_mib} MiB of room was refused")


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(s, marks=[] if IS_CHOSEN or s < SEEDS_PER_DECK else pytest.mark.thorough)
        for s in SEEDS
    ],
)
def test_a_session_changes_no_bit(seed, disk_folder, monkeypatch):
    if seed % 2:  # so that the plan recomputes all that it can
        monkeypatch.setattr(planned, "_time_ns", lambda work, _: work() is None)
    wanted = Loop(seed, disk_folder).run()
    got, report = run_in_little_room(seed, disk_folder)
    for (event, seen), (_, seen_with_no_session) in zip(got, wanted, strict=True):
        assert seen == seen_with_no_session, f"{event} differs first, of {list(dict(wanted))}"
    assert report.parameters.written_bytes > 0


def test_a_seed_decides_everything(disk_folder):
    assert Loop(SEEDS[0], disk_folder).run() == Loop(SEEDS[0], disk_folder).run()
