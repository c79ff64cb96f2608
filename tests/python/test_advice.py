"""The report's account of wear, and its advice. No test depends on how long a real step stalls."""

import dataclasses
import json
import pickle
from unittest import mock

import ebbtide
import pytest
import torch
from budgets import MIB, tight_session
from ebbtide import _native
from ebbtide._trace import advice
from ebbtide._trace.trace import UPDATE, Point, packed, unpacked
from training import LanguageModel, light_pass


def model():
    return LanguageModel(width=256, depth=4)


def take_step(network, optimizer, *, clips=False):
    light_pass(network, 0)
    if clips:
        optimizer.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()


def advised(session, *, disk_seconds, spare_bytes=0):
    """The report, had the last step stalled, had its passes computed for a second, and had the disk
    needed this long to move all the pieces once."""
    step = session._memory.last_step()
    tables = unpacked(step)
    points = [Point(*row) for row in tables["points"]]
    each_ns = 10**9 // sum(point.phase != UPDATE for point in points)
    timed = (point._replace(compute_ns=each_ns * (point.phase != UPDATE)) for point in points)
    rate = sum(size_bytes for size_bytes, *_ in tables["pieces"]) / disk_seconds
    tiers = [tables["tiers"][0], *((tier[0], rate, rate, 0) for tier in tables["tiers"][1:])]
    step |= {"points": packed("points", timed), "tiers": packed("tiers", tiers)}
    report = dataclasses.replace(session.report(), last_step_seconds=1, last_step_stall_seconds=0.5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(advice, "parse_size", lambda *_, **__: step["budget_bytes"] + spare_bytes)
        report = advice.with_advice(report, lambda: step, session._tracker.steps.optimizers)
        assert report.advice
    return report


@pytest.fixture(scope="module", autouse=True)
def _libraries_are_paged_in():
    network = model()
    take_step(network, ebbtide.AdamW(network.parameters()), clips=True)


def trained(session, make_optimizer=ebbtide.AdamW, *, clips=False, **options):
    network = model()
    optimizer = make_optimizer(network.parameters(), **options)
    session.attach(network, optimizer)
    for _ in range(3):
        take_step(network, optimizer, clips=clips)
    return network, optimizer


def test_the_report_gives_the_writes_of_the_last_step_and_of_a_day():
    with tight_session(20) as session:
        assert "Wear" not in str(session.report())
        job = trained(session)
        before = session.report()
        take_step(*job)
        report = session.report()
    written_bytes = report.last_step_written_bytes
    assert written_bytes == pytest.approx(report.written_bytes - before.written_bytes, abs=4 * MIB)
    assert 0 < report.last_step_stall_seconds < report.last_step_seconds
    slow = dataclasses.replace(report, last_step_seconds=3600, last_step_written_bytes=MIB)
    assert "1 MiB written in the last step, or 24 MiB a day" in str(slow)


@pytest.mark.parametrize(
    ("options", "may_overlap", "may_update_in_backward", "state_saving"),
    [
        ({}, True, True, 1 - 2.25 / 8),
        ({"overlap": True, "amsgrad": True}, False, True, 1 - 6.25 / 12),
        ({"clips": True, "state_bits": 8}, True, False, 0),
        ({"in_backward": True}, False, False, 1 - 2.25 / 8),
        ({"make_optimizer": torch.optim.SGD}, False, False, 0),
    ],
    ids=str,
)
def test_it_offers_only_what_the_loop_allows_and_lacks(
    options, may_overlap, may_update_in_backward, state_saving, monkeypatch
):
    monkeypatch.setattr(advice, "_NOTABLE_STALL_SHARE", -1)
    with ebbtide.Session("100%") as session:
        _job = trained(session, **options)
    with mock.patch.object(_native, "plan_remedy", wraps=_native.plan_remedy) as plan_remedy:
        assert session.report().advice is None  # everything fits
    assert plan_remedy.call_args.args[2:4] == (may_overlap, may_update_in_backward)
    assert plan_remedy.call_args.args[5] == pytest.approx(state_saving)


def test_it_names_an_option_a_budget_that_the_machine_has_or_a_disk(monkeypatch):
    with tight_session(20) as session:
        _job = trained(session, clips=True)
        report = advised(session, disk_seconds=0.1)
        assert "50% of the last step. What would help most is AdamW(overlap=True)." in str(report)
        assert report.advice.seconds_after == pytest.approx(1, abs=0.03)
        assert advised(session, disk_seconds=5).advice.change == "AdamW(state_bits=8)"
        monkeypatch.setattr(ebbtide.AdamW, "_saving_of_8_bits", lambda _: 0)
        assert advised(session, disk_seconds=5).advice.change == "a disk that is twice as fast"
        more_mib = session.report().budget_bytes // MIB + 24
        spare_bytes = more_mib * MIB - session.report().budget_bytes
        change = advised(session, disk_seconds=5, spare_bytes=spare_bytes).advice.change
        assert change == f'Session(memory="{more_mib}MiB")'


def test_advice_is_worked_out_once_when_it_is_read_and_outlives_the_session(monkeypatch):
    calls = []
    monkeypatch.setattr(_native, "plan_remedy", lambda *_: calls.append(1) or (0, 0, 4e9, 3e9))
    with ebbtide.Session("100%") as session:
        _job = trained(session)
        assert session.report().advice is None
        monkeypatch.setattr(advice, "_NOTABLE_STALL_SHARE", -1)
    report = pickle.loads(pickle.dumps(session.report()))
    assert json.dumps(dataclasses.asdict(report))
    assert not calls
    assert "shorten the step by 25%, from 4 s to 3 s" in str(report)
    assert len(calls) == 1
