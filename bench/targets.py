"""Judges a comparison. A target whose contenders were not both measured is left out."""

from collections.abc import Iterator
from typing import NamedTuple

from disk import AIO, DIRECTIONS, QUEUE
from results import OUR_UPDATE, Results, Spread, peak_mib, step_seconds
from runs import Outcome
from setups import PLAIN, SLOW_VARIANTS, WORKLOADS, ZERO3_SMALLEST, budgeted, compared, slowed

ASSUMED_DISK_RATE = 1.7e9
SHARE_OF_ZERO3_MEMORY = 0.5
TIMES_ZERO3_SPEED = 1.7
MOST_LOSS_DEVIATION = 1e-3
TIMES_BEST_UPDATE = {"fp32, 1 tensor": 1.0, "bf16, 1 tensor": 1.5}


class Verdict(NamedTuple):
    target: str
    measured: str
    met: bool


def judge(results: Results) -> Iterator[Verdict]:
    for model, setups in results.training.items():
        yield from _against_plain(model, setups)
        yield from _against_zero3(model, setups)
        yield from _on_the_slow_disk(model, setups)
        yield from _promises(model, setups)
        yield from _same_work(model, setups)
    yield from _against_aio(results)
    yield from _against_updates(results)


def _disk_floor_seconds(run: Outcome) -> float:
    """How long a slow disk needs for a step's bytes. A fast one is no excuse."""
    if min(run.disk_read_rate, run.disk_write_rate) >= ASSUMED_DISK_RATE:
        return 0
    return run.read_bytes / run.disk_read_rate + run.written_bytes / run.disk_write_rate


def _against_plain(model: str, setups: dict[str, list[Outcome]]) -> Iterator[Verdict]:
    if not (targets := WORKLOADS[model].targets):
        return
    allow_mib, most_ratio = targets.against_plain_mib, targets.most_times_plain
    ours, plain = setups.get(budgeted(allow_mib).name), setups.get(PLAIN.name)
    if not (ours and plain):
        return
    floors = [_disk_floor_seconds(run) for run in ours]
    bounds = list(map(max, step_seconds(plain), floors))
    ratio = Spread.of_ratios(step_seconds(ours), bounds)
    rival = "plain's time" if bounds == step_seconds(plain)[: len(bounds)] else "the disk's floor"
    yield Verdict(
        f"`{model}` in {allow_mib} MiB: at most {most_ratio}x {rival}",
        ratio.text(2, "x"),
        ratio.median <= most_ratio,
    )


def _against_zero3(model: str, setups: dict[str, list[Outcome]]) -> Iterator[Verdict]:
    if not (targets := WORKLOADS[model].targets):
        return
    allow_mib = targets.against_zero3_mib
    ours, theirs = setups.get(budgeted(allow_mib).name), setups.get(ZERO3_SMALLEST.name)
    if not (ours and theirs):
        return
    share = peak_mib(ours).median / peak_mib(theirs).median
    speed = Spread.of_ratios(step_seconds(theirs), step_seconds(ours))
    yield Verdict(
        f"`{model}` in {allow_mib} MiB: half of `{ZERO3_SMALLEST.name}`'s memory, and "
        f"{TIMES_ZERO3_SPEED}x its speed",
        f"{share:.2f} of the memory, {speed.text(2, 'x')}",
        share <= SHARE_OF_ZERO3_MEMORY and speed.median >= TIMES_ZERO3_SPEED,
    )


def _on_the_slow_disk(model: str, setups: dict[str, list[Outcome]]) -> Iterator[Verdict]:
    workload, plain = WORKLOADS[model], setups.get(PLAIN.name)
    for setup, variant in zip(slowed(workload), SLOW_VARIANTS.values(), strict=False):
        if not (workload.targets and (ours := setups.get(setup.name))):
            continue
        moved = Spread.of((run.read_bytes + run.written_bytes) / 2**30 for run in ours)
        target = f"`{model}`, `{setup.name}`: at most {variant.most_gib_moved} GiB moved"
        yield Verdict(target, moved.text(1, " GiB"), moved.median <= variant.most_gib_moved)
        if plain and (most_ratio := variant.most_times_plain):
            ratio = Spread.of_ratios(step_seconds(ours), step_seconds(plain))
            target = f"`{model}`, `{setup.name}`: at most {most_ratio}x plain's time"
            yield Verdict(target, ratio.text(2, "x"), ratio.median <= most_ratio)


def _promises(model: str, setups: dict[str, list[Outcome]]) -> Iterator[Verdict]:
    ours = [setup for setup in compared(WORKLOADS[model]) if setup.allow_mib]
    runs = [(setup, run) for setup in ours for run in setups.get(setup.name, ())]
    if not runs:
        return
    spare_mib = min(setup.allow_mib - run.peak_mib for setup, run in runs)
    yield Verdict(f"`{model}`: every budget holds", f"{spare_mib} MiB to spare", spare_mib >= 0)
    runs = [(setup, run) for setup, run in runs if setup.trains_as_plain]
    steps = zip(*(run.losses for _, run in runs), strict=False)
    differing = sum(len(set(losses)) > 1 for losses in steps)
    if len(runs) > 1:
        yield Verdict(
            f"`{model}`: the same losses under every budget",
            f"{differing} steps differ, in {len(runs)} runs",
            differing == 0,
        )


def _same_work(model: str, setups: dict[str, list[Outcome]]) -> Iterator[Verdict]:
    """A set-up that skipped a part of the training would be no peer."""
    if PLAIN.name not in setups or len(setups) == 1:
        return
    others = {setup.name for setup in compared(WORKLOADS[model]) if not setup.trains_as_plain}
    deviation = max(
        abs(loss / wanted - 1)
        for name, runs in setups.items()
        if name not in others
        for run in runs
        for loss, wanted in zip(run.losses, setups[PLAIN.name][0].losses, strict=False)
    )
    yield Verdict(
        f"`{model}`: every set-up's losses within {MOST_LOSS_DEVIATION:.1%} of plain's",
        f"{deviation:.4%}",
        deviation <= MOST_LOSS_DEVIATION,
    )


def _against_aio(results: Results) -> Iterator[Verdict]:
    ours, theirs = results.disk.get(QUEUE), results.disk.get(AIO)
    for direction in DIRECTIONS if ours and theirs else ():
        ratio = Spread.of_ratios(*([run[direction] for run in runs] for runs in (ours, theirs)))
        target = f"At least the {direction} rate of DeepSpeed's aio handle"
        yield Verdict(target, ratio.text(2, "x"), ratio.median >= 1)


def _against_updates(results: Results) -> Iterator[Verdict]:
    for case, least_ratio in TIMES_BEST_UPDATE.items():
        if rates := results.update.get(case):
            rivals = rates.keys() - {OUR_UPDATE}
            ratio = min(Spread.of_ratios(rates[OUR_UPDATE], rates[rival]) for rival in rivals)
            target = f"The update in {case}: at least {least_ratio}x the fastest peer's speed"
            yield Verdict(target, ratio.text(2, "x"), ratio.median >= least_ratio)
