"""Compare Ebbtide with its peers, in turns, and judge the targets.

    python bench/compare.py                    # everything
    python bench/compare.py gpt2 --setups plain 'ebbtide-*'
    python bench/compare.py llama-325m --setups plain 'slow-*'
    python bench/compare.py --report --page docs/benchmarks.md --picture docs/comparison.svg

Progress goes to standard error, and Markdown tables to standard output. A peer that is not
installed is skipped. The exit status is 1 if a target is missed. Run nothing else meanwhile.
"""

import argparse
import importlib.metadata
import os
import re
import shutil
import sys
from fnmatch import fnmatch
from pathlib import Path

import disk
import slow_disk
import tables
from processes import DEEPSPEED_ENVIRONMENT, INSTALL_HINTS, is_installed, rotated, run_apart
from results import Results, Spread, step_seconds
from runs import DEFAULT_FOLDER, WARM_UP_STEPS, Job, run
from setups import PLAIN, SLOW_DISK_BYTES_PER_PLAIN_STEP, WORKLOADS, Setup, compared, targeted
from targets import judge

DEFAULT_PARTS = ["update", "disk", "gpt2", "llama-325m"]
UPDATE_CASES = {
    "fp32, 1 tensor": ("fp32", 1),
    "fp32, 256 tensors": ("fp32", 256),
    "bf16, 1 tensor": ("bf16", 1),
}
BUILD_HINT = "cmake -S . -B build/bench -DEBB_TESTS=ON && cmake --build build/bench"


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def has_peer(peer: str) -> bool:
    if not (installed := is_installed(peer)):
        say(f"skipping {peer}; to include it: {INSTALL_HINTS[peer]}")
    return installed


def describe_machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    packages = ["torch", "transformers", *filter(is_installed, ["deepspeed"])]
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of "
        f"{processor[1] if processor else os.uname().machine} with {memory_gib:.0f} GiB; "
        + ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
        + "."
    )


def slow_disk_rate(model: str, results: Results, options: argparse.Namespace) -> float:
    """0 if there can be no slow disk."""
    plain = results.training.get(model, {}).get(PLAIN.name)
    if not shutil.which(slow_disk.COMPILER):
        say(f"skipping the slow disk, which needs {slow_disk.COMPILER}")
    elif options.slow_disk_gb_s:
        return options.slow_disk_gb_s * 1e9
    elif plain:
        return SLOW_DISK_BYTES_PER_PLAIN_STEP / Spread.of(step_seconds(plain)).median
    else:
        say(f"skipping the slow disk, which needs a run of {PLAIN.name} or --slow-disk-gb-s")
    return 0


def add_run(model: str, setup: Setup, results: Results, options: argparse.Namespace) -> None:
    rate = slow_disk_rate(model, results, options) if setup.on_slow_disk else 0
    if setup.on_slow_disk and not rate:
        return
    try:
        outcome = run(
            Job(WORKLOADS[model], setup, options.steps, options.folder, slow_disk_rate=rate)
        )
    except Exception as error:
        if setup.system == "ebbtide":
            raise
        say(f"{model}, {setup.name}: failed, and is left out: {error!r}")
        return
    runs = results.training.setdefault(model, {}).setdefault(setup.name, [])
    runs.append(outcome)
    say(f"{model}, round {len(runs)}, {setup.name:24}{outcome}")
    results.save(options.results)


def compare_training(model: str, results: Results, options: argparse.Namespace) -> None:
    workload = WORKLOADS[model]
    setups = [s for s in compared(workload) if any(fnmatch(s.name, p) for p in options.setups)]
    if any(setup.system == "deepspeed" for setup in setups) and not has_peer("deepspeed"):
        setups = [setup for setup in setups if setup.system != "deepspeed"]
    # Those that are judged against each other run next to each other.
    heats = (
        ([s for s in targeted(workload) if s in setups], options.rounds),
        ([s for s in setups if s not in targeted(workload)], options.other_rounds),
    )
    for turn in range(max(options.rounds, options.other_rounds)):
        for setup in (s for heat, rounds in heats if turn < rounds for s in rotated(heat, turn)):
            if len(results.training.get(model, {}).get(setup.name, ())) <= turn:
                add_run(model, setup, results, options)


def compare_disk(results: Results, options: argparse.Namespace) -> None:
    if results.disk:
        return
    contenders = [disk.QUEUE, disk.QUEUE_ON_THREADS]
    if not options.queue_program.exists():
        say(f"skipping the disk queue, as there is no {options.queue_program}: {BUILD_HINT}")
        contenders = []
    contenders += [disk.FIO] * has_peer("fio") + [disk.AIO] * has_peer("deepspeed")
    sweep = disk.Sweep(options.folder, options.file_mib << 20)
    race = (disk.race, sweep, options.queue_program.absolute(), contenders, options.short_rounds)
    results.disk = run_apart(*race, environment=DEEPSPEED_ENVIRONMENT | disk.HUGE_PAGES)
    results.save(options.results)


def race_updates(
    elements: int, rounds: int, with_deepspeed: bool
) -> dict[str, dict[str, list[float]]]:
    import adamw

    return {
        case: adamw.race(dtype, [elements // tensors] * tensors, rounds, with_deepspeed)
        for case, (dtype, tensors) in UPDATE_CASES.items()
    }


def compare_update(results: Results, options: argparse.Namespace) -> None:
    if results.update:
        return
    race = (race_updates, options.mebi_elements << 20, options.short_rounds, has_peer("deepspeed"))
    results.update = run_apart(*race, environment=DEEPSPEED_ENVIRONMENT)
    results.save(options.results)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, known_parts = parser.add_argument, ["update", "disk", *WORKLOADS]
    add("parts", nargs="*", default=DEFAULT_PARTS, help=f"of: {', '.join(known_parts)}")
    add("--setups", nargs="+", default=["*"], metavar="PATTERN", help="train only with these")
    add("--rounds", type=int, default=3, help="of training (default 3)")
    add("--other-rounds", type=int, help="for set-ups that no target needs (default: the same)")
    add("--short-rounds", type=int, default=15, help="of the disk and the update (default 15)")
    add("--steps", type=int, default=5, help=f"in a run; {WARM_UP_STEPS} warm up (default 5)")
    add("--folder", default=DEFAULT_FOLDER, help=f"for swap files (default {DEFAULT_FOLDER})")
    add("--slow-disk-gb-s", type=float, help="its rate (default: in proportion to plain's speed)")
    add("--file-mib", type=int, default=512, help="the size of the disk's file (default 512)")
    add("--mebi-elements", type=int, default=64, help="in the update (default 64)")
    add("--queue-program", type=Path, default=Path("build/bench/bench_disk_queue"))
    add("--results", type=Path, default=Path("build/comparison.json"), help="saved after each run")
    add("--resume", action="store_true", help="keep the saved results, and add what they lack")
    add("--report", action="store_true", help="measure nothing, and show the saved results")
    add("--picture", type=Path, help="draw step time against peak memory in this SVG file")
    add("--page", type=Path, help="replace the tables in this Markdown file")
    options = parser.parse_args()
    if options.other_rounds is None:
        options.other_rounds = options.rounds
    if unknown := [part for part in options.parts if part not in known_parts]:
        parser.error(f"{unknown[0]!r} is none of {', '.join(known_parts)}")
    if options.steps <= WARM_UP_STEPS or min(options.rounds, options.short_rounds) < 1:
        parser.error(f"give more than {WARM_UP_STEPS} steps, and at least one round")
    if options.slow_disk_gb_s is not None and not options.slow_disk_gb_s > 0:
        parser.error("--slow-disk-gb-s must be above 0")
    if options.report and not options.results.exists():
        parser.error(f"there are no results in {options.results}")
    return options


def main() -> int:
    options = parse_options()
    keeps_saved = (options.resume or options.report) and options.results.exists()
    results = Results.load(options.results) if keeps_saved else Results(describe_machine())
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for part in [] if options.report else options.parts:
        say(f"comparing: {part}")
        if part == "update":
            compare_update(results, options)
        elif part == "disk":
            compare_disk(results, options)
        else:
            compare_training(part, results, options)
    print(tables.markdown(results))
    if options.page:
        options.page.write_text(tables.put_in_page(options.page.read_text(), results))
    if options.picture and results.training:
        import picture

        options.picture.write_text(picture.draw(results))
    return 0 if all(verdict.met for verdict in judge(results)) else 1


if __name__ == "__main__":
    sys.exit(main())
