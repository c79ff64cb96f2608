"""What `make test-gpu`, `make bench-gpu` and `ebbtide doctor` do on a GPU, done on the rig."""

import re
import sys

import gpu_step_time
import pytest
import registry
import rig
from ebbtide._cli import doctor
from gpu_step_time import Outcome, Target

CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_NO_DEVICE = 2, 100
CASES = [
    pytest.param(case, id=name, marks=[pytest.mark.thorough] * (name in registry.THOROUGH))
    for name, case in registry.all_cases().items()
]


@pytest.mark.parametrize("case", CASES)
def test_case(case):
    case()


def test_the_runner_counts_failures(monkeypatch, capsys):
    monkeypatch.setattr("os.environ", {})
    from run import run_cases

    assert run_cases({"good": lambda: None, "bad": lambda: 1 / 0}) == 1
    assert re.search(
        r"good ok.*bad FAILED.*ZeroDiv.*1 passed, 1 failed", capsys.readouterr().out, re.S
    )


def benchmark(capsys, arguments):
    """The exit status, and the cells of each set-up by their columns."""
    shape = "--width 32 --layers 2 --vocabulary 64 --rows 4 --length 16 --steps 1 --probe 1MiB"
    status = gpu_step_time.main(f"{shape} {arguments}".split())
    output = capsys.readouterr().out
    assert re.search(r"moves [\d.]+ GB/s to the host, [\d.]+ GB/s back.\n.* is a model", output)
    rows = (map(str.strip, line.split("|")[1:-1]) for line in output.splitlines() if "| `" in line)
    tables = (dict(zip(gpu_step_time.COLUMNS, row, strict=True)) for row in rows)
    return status, {cells["Set-up"].strip("`"): cells for cells in tables}


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_the_benchmark(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.optim", None)
    monkeypatch.setattr(gpu_step_time, "WARM_UP_STEPS", 1)
    status, rows = benchmark(capsys, "--setups [!f]* --budgets 1TiB 1GiB 500KiB 1KiB")
    assert status == 1
    assert rows["ebbtide-1KiB"]["Target"].startswith("**missed**: BudgetError")
    assert rows["ebbtide-1TiB"]["Target"] == "skipped: the device has only 80 GiB"
    assert rows["torchao-offload"]["Target"].startswith("skipped: ModuleNotFoundError")
    ample, tight = rows["ebbtide-1GiB"], rows["ebbtide-500KiB"]
    assert ample["Target"] == tight["Target"] == "met: within its budget"
    assert ample["Last loss"] == tight["Last loss"] != ""
    assert ample["Back"] == "0 B" != tight["Back"]
    assert rows["plain"]["Last loss"] == rows["checkpointing"]["Last loss"] != ""
    assert rows["plain"]["Last loss"] == rows["save_on_cpu"]["Last loss"]


def test_the_benchmark_starts_nothing_once_its_time_is_up(capsys):
    status, rows = benchmark(capsys, "--seconds -1")
    assert (status, len(rows)) == (0, 9)
    assert {cells["Target"] for cells in rows.values()} == {"skipped: no time is left"}


@pytest.mark.parametrize(
    ("seconds", "reserved_gib", "rival", "verdict"),
    [
        (2.2, 1, "plain", (True, "1.10x plain, for 1.2x")),
        (2.6, 1, "plain", (False, "1.30x plain, for 1.2x")),
        (2.6, 1, "one that was skipped", (True, "within its budget")),
        (2.0, 2, "plain", (False, "over its budget")),
    ],
)
def test_a_budget_is_judged_against_its_rival(seconds, reserved_gib, rival, verdict):
    ours, done = Outcome(seconds, 0, reserved_gib << 30), {"plain": Outcome(2, 0, 0)}
    assert gpu_step_time.judge(ours, 1 << 30, Target(1.2, rival), done) == verdict


def test_the_doctor_describes_the_device(monkeypatch):
    monkeypatch.setattr(doctor, "_LINK_PROBE_BYTES", 1 << 20)
    findings = dict(doctor._devices())
    assert findings["CUDA driver"].startswith("for CUDA 13.")
    assert findings["  cuda:0"] == "Mock GPU, 80 GiB"
    assert re.fullmatch(r".*iB/s from cuda:0 to pinned memory, .*iB/s back", findings["  link"])
    assert "not yet run on a real GPU" in findings["GPU support"]


@pytest.mark.parametrize(
    ("failure", "label", "words"),
    [
        ({"FAIL_cuInit": CUDA_ERROR_NO_DEVICE}, "CUDA driver", "none (no CUDA device"),
        ({"FAIL_cuMemHostRegister": CUDA_ERROR_OUT_OF_MEMORY}, "warning", "cuMemHostRegister"),
    ],
)
def test_the_doctor_says_what_is_wrong(failure, label, words):
    with rig.settings(**failure):
        assert words in dict(doctor._devices())[label]
