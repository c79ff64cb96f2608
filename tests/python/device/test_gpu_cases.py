"""What `make test-gpu`, `make bench-gpu` and `ebbtide doctor` do on a GPU, done on the rig."""

import re

import gpu_step_time
import pytest
import registry
import rig
from ebbtide._cli import doctor
from gpu_step_time import Outcome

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


def test_the_benchmark(capsys):
    shape = "--width 32 --layers 4 --vocabulary 64 --rows 4 --length 16"
    gpu_step_time.main(f"{shape} --shares 0.5 --steps 1 --probe 1MiB".split())
    output = capsys.readouterr().out
    assert re.search(r"link: [\d.]+ GB/s to the host, [\d.]+ GB/s back", output)
    plain_loss, paged_loss = re.findall(r"loss ([\d.]+)", output)
    assert plain_loss == paged_loss
    assert re.search(r"each step moves [1-9].* to the host and [1-9].* back", output)
    assert "overshot" not in output


@pytest.mark.parametrize(("moved", "seconds"), [((10, 20), 2.2), ((50, 20), 5.5), ((10, 60), 3.3)])
def test_the_target_is_set_by_the_step_or_the_busier_direction(moved, seconds):
    target = gpu_step_time.target_seconds(Outcome(2, 0, 0), Outcome(0, 0, 0, *moved), (10, 20))
    assert target == pytest.approx(seconds)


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
