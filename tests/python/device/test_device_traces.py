"""The trace and the picture of a step on a GPU, and what `ebbtide plan` predicts from them."""

import pytest
from ebbtide._base.sizes import parse_size
from ebbtide._cli import main
from ebbtide._trace.file import read_trace
from gpu_cases import trained
from gpu_training import one_pass, update
from test_advice import advised


@pytest.fixture
def step(tmp_path):
    with trained() as (session, model, optimizer):
        for _ in range(3):
            before = session.report().device
            one_pass(model)
            update(model, optimizer)
        session.save_trace(tmp_path / "step.json")
        session.save_picture(tmp_path / "step.svg")
        return before, session.report()


def test_the_trace_has_three_tiers_and_the_traffic_of_the_link(step, tmp_path):
    before, report = step
    trace = read_trace(tmp_path / "step.json")
    assert len(trace.tiers) == 3
    assert trace.budget_bytes == report.device.budget_bytes
    assert trace.ram_budget_bytes == report.budget_bytes
    assert [span.name for span in trace.phase_spans()] == ["forward", "backward", "update"]
    fetched_bytes = report.device.to_device_bytes - before.to_device_bytes
    assert trace.samples[-1].read_bytes == pytest.approx(fetched_bytes, rel=0.1)
    assert "link reads" in (tmp_path / "step.svg").read_text()


@pytest.mark.usefixtures("step")
def test_plan_predicts_for_another_device_budget(tmp_path, capsys):
    def predicted_read_bytes(*options):
        assert main(["plan", str(tmp_path / "step.json"), *options]) == 0
        (row,) = (line for line in capsys.readouterr().out.split("\n") if line.startswith("read"))
        return parse_size(row[-13:], name="read", allow_zero=True)

    assert predicted_read_bytes() > 0
    assert predicted_read_bytes("--device-memory", "1GiB", "--memory", "4GiB") == 0
    assert main(["plan", str(tmp_path / "step.json"), "--device-memory", "1KiB"]) == 1
    assert "the least budget is --device-memory" in capsys.readouterr().err


def test_the_advice_names_the_budget_of_the_device_and_the_link_causes_no_wear():
    with trained() as (session, model, optimizer):
        for _ in range(2):
            update(model, optimizer)
            one_pass(model)
        report = advised(session, disk_seconds=50, spare_bytes=1 << 40)
    assert report.advice.change.startswith('Session(device_memory="')
    assert "0 B written in the last step" in str(report)
    assert session.report().last_step_seconds > 0
