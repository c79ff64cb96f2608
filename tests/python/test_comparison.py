"""The benchmarks' programs, at sizes that measure nothing."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]


def bench(program, folder, *arguments, hides_programs=True):
    path = {"PATH": ""} if hides_programs else {}  # fio and the compiler
    return subprocess.run(
        [sys.executable, ROOT / "bench" / program, *arguments],
        cwd=folder,
        env=os.environ | path | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


def compare(folder, *arguments, **options):
    return bench("compare.py", folder, "--results", "results.json", *arguments, **options)


def row(table, start):
    (line,) = (line for line in table.splitlines() if line.startswith(f"| {start}"))
    return [cell.strip() for cell in line.split("|")[2:-1]]


@pytest.mark.skipif(importlib.util.find_spec("deepspeed"), reason="DeepSpeed compiles for minutes")
def test_it_measures_what_is_installed_and_resumes(disk_folder):
    arguments = ["tiny", "disk", "--setups", "ebbtide-*", "zero3-*", "slow-*"]
    arguments += ["--folder", disk_folder, "--rounds", "1", "--steps", "3"]
    first = compare(disk_folder, *arguments)
    assert first.returncode == 0, first.stderr
    assert "pip install deepspeed" in first.stderr
    assert "install fio" in first.stderr
    assert "skipping the slow disk, which needs cc" in first.stderr
    assert row(first.stdout, "`tiny`: every budget holds")[-1] == "met"
    saved = json.loads(Path(disk_folder, "results.json").read_text())
    assert list(saved["training"]["tiny"]) == ["ebbtide-256"]

    resumed = compare(disk_folder, *arguments, "--resume")
    assert "round 1" not in resumed.stderr
    assert resumed.stdout == first.stdout


def runs(peak_mib, *seconds, **rest):
    common = {"imports_mib": 700, "peak_mib": peak_mib, "losses": [9.0, 8.0, 7.0]}
    return [common | {"step_seconds": [99, 99, each]} | rest for each in seconds]


def test_it_judges_and_draws_saved_results(tmp_path):
    traffic = {"read_bytes": 6e9, "written_bytes": 6e9, "disk_read_rate": 2e9}
    training = {
        "gpt2": {
            "plain": runs(4000, 8, 10, 9),
            "ebbtide-1200": runs(1201, 8.8, 10.5, 8.1, disk_write_rate=2e9, **traffic),
            "ebbtide-1100": runs(1000, 8, 8, 8),
            "zero3-smallest": runs(2000, 16, 16, 16),
        },
        "llama-325m": {
            "plain": runs(7000, 10),
            "ebbtide-768": runs(750, 15.3, disk_write_rate=0.5e9, **traffic),
            "zero3-smallest": runs(1400, 40, losses=[9.0, 8.0, 7.1]),
            "slow-768-in-backward": runs(760, 20, losses=[9.0, 5.0, 5.0], slow_disk_rate=0.57e9),
        },
    }
    disk = {
        "Ebbtide, io_uring": [{"write": 3e9, "read": 2e9}],
        "DeepSpeed aio": [{"write": 2e9, "read": 4e9}],
    }
    update = {"fp32, 1 tensor": {"Ebbtide": [3e9], "slow": [1e9], "fast": [2e9]}}
    results = {"machine": "A machine.", "training": training, "disk": disk, "update": update}
    (tmp_path / "results.json").write_text(json.dumps(results))
    page = tmp_path / "page.md"
    page.write_text((ROOT / "docs/benchmarks.md").read_text())

    done = compare(tmp_path, "--report", "--picture", "picture.svg", "--page", page)
    assert (done.returncode, done.stderr) == (1, "")
    verdicts = {
        "`gpt2` in 1200 MiB: at most 1.0x plain": ["1.05x (0.90 to 1.10)", "**missed**"],
        "`gpt2` in 1100 MiB: half": ["0.50 of the memory, 2.00x", "met"],
        "`gpt2`: every budget holds": ["-1 MiB to spare", "**missed**"],
        "`gpt2`: the same losses": ["0 steps differ, in 6 runs", "met"],
        "`llama-325m` in 768 MiB: at most 1.05x the disk's floor": ["1.02x", "met"],
        "`llama-325m` in 768 MiB: half": ["0.54 of the memory, 2.61x", "**missed**"],
        "`llama-325m`: every set-up's losses": ["1.4286%", "**missed**"],
        "`llama-325m`: every budget holds": ["8 MiB to spare", "met"],
        "`llama-325m`, `slow-768-in-backward`: at most 6.8 GiB": ["0.0 GiB", "met"],
        "`llama-325m`, `slow-768-in-backward`: at most 1.4x": ["2.00x", "**missed**"],
        "At least the write rate": ["1.50x", "met"],
        "At least the read rate": ["0.50x", "**missed**"],
        "The update in fp32": ["1.50x", "met"],
    }
    assert {target: row(done.stdout, target) for target in verdicts} == verdicts
    assert row(done.stdout, "`slow-768-in-backward`")[2] == "2.00x"
    assert "The slow disk moved 0.57 GB/s." in done.stdout
    assert done.stdout in page.read_text()
    assert page.read_text().count("### Targets") == 1

    picture = ElementTree.parse(tmp_path / "picture.svg")
    gpt2, llama = (panel.findall("{*}circle") for panel in picture.findall("{*}g"))
    assert (len(gpt2), len(llama)) == (4, 3)
    ours, zero3, plain = (float(mark.get("cy")) for mark in llama)  # from left to right
    assert zero3 < ours < plain


@pytest.mark.thorough
def test_the_slow_disk_follows_the_speed_of_plain(disk_folder):
    arguments = ["tiny", "--setups", "plain", "slow-*", "--folder", disk_folder]
    done = compare(disk_folder, *arguments, "--rounds", "1", "--steps", "3", hides_programs=False)
    assert done.returncode == 0, done.stderr
    saved = json.loads(Path(disk_folder, "results.json").read_text())["training"]["tiny"]
    (plain,), (slow,) = saved["plain"], saved["slow-256-overlap"]
    assert slow["slow_disk_rate"] == pytest.approx(5.7e9 / plain["step_seconds"][-1])


@pytest.mark.thorough
def test_runs_that_take_turns_train_alike(disk_folder):
    arguments = ["tiny", "--allow-mib", "256", "--steps", "3", "--folder", disk_folder]
    done = bench("step_time.py", disk_folder, *arguments, "--sliced", "--verify")
    assert done.returncode == 0, done.stderr
    assert "step time against plain" in done.stdout
    assert "identical to those with no session" in done.stdout
