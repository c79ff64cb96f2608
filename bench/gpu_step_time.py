"""Train a 1.1B Llama in bf16 on a GPU: with stock PyTorch, in budgets, and with other offloaders.

    make bench-gpu
    make bench-gpu ARGS="--setups plain 'ebbtide-*' --budgets 16GiB --mode virtual --overlap"

Each row of a Markdown table is printed as it is measured. A set-up that cannot run here is skipped,
with its reason. The exit status is 1 if a budget is not kept or a target is missed. The weights are
random, and nothing is downloaded.
"""

import argparse
import functools
import gc
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import NamedTuple

import ebbtide
import gpu_trainers
import torch
from ebbtide import _native
from ebbtide._base.sizes import format_size, parse_size
from ebbtide._device import vendors
from gpu_trainers import Build, Trainer
from transformers import AutoModelForCausalLM, LlamaConfig

# The first step has no plan and makes the optimizer's state; the next ones fill the pinned pool.
WARM_UP_STEPS = 4
# A smaller budget caps only what is allocated.
LEAST_BUDGET_FOR_RESERVE_BYTES = 160 << 20
PLAIN, CHECKPOINTING = "plain", "checkpointing"
COLUMNS = (
    *("Set-up", "Peak", "Reserved", "s/step", "Against plain", "Last loss"),
    *("To the host", "Back", "Margin", "Cache flushes", "Target"),
)


class Target(NamedTuple):
    most_times: float
    rival: str


class Budget(NamedTuple):
    size: str
    target: Target | None = None
    overlap: bool = False
    recompute_layers: str | None = None


# The targets are meant for the default model on an H100.
BUDGETS = (
    Budget("76GiB", Target(1.1, PLAIN)),
    Budget("40GiB", Target(1.2, PLAIN)),
    Budget("24GiB", Target(1.0, CHECKPOINTING), recompute_layers="auto"),
    Budget("12GiB", Target(2.0, PLAIN), overlap=True, recompute_layers="auto"),
)


class Setup(NamedTuple):
    name: str
    trainer: Callable[[Build], AbstractContextManager[Trainer]]
    budget: Budget | None = None
    #: It may put as much in RAM as plain has on the device, and nothing stops it at the RAM's end.
    fills_ram: bool = False


@dataclass
class Outcome:
    seconds: float
    peak_bytes: int
    reserved_bytes: int
    loss: float = 0
    to_host_bytes: int = 0  #: these three in the last step
    to_device_bytes: int = 0
    flushes: int = 0  #: the times that the allocator gave its free pages back to the driver
    margin_bytes: int = 0


class Skipped(Exception):
    pass


def setups(options: argparse.Namespace) -> list[Setup]:
    """Those that leave pinned RAM behind, or that may end the process, come last."""

    def ours(budget: Budget) -> Setup:
        trainer = functools.partial(
            gpu_trainers.budgeted,
            session_options={
                "memory": options.memory,
                "device_memory": budget.size,
                "path": options.folder,
            },
            policy=ebbtide.Policy(
                optimizer_mode=options.mode, recompute_layers=budget.recompute_layers
            ),
            overlap=budget.overlap or options.overlap,
        )
        return Setup(f"ebbtide-{budget.size}", trainer, budget)

    every = [
        Setup(PLAIN, gpu_trainers.plain),
        Setup(CHECKPOINTING, gpu_trainers.checkpointing),
        *map(ours, map(Budget, options.budgets) if options.budgets else BUDGETS),
        Setup("save_on_cpu", gpu_trainers.save_on_cpu, fills_ram=True),
        Setup("torchao-offload", gpu_trainers.torchao_offload, fills_ram=True),
        Setup("fsdp2-offload", gpu_trainers.fsdp2_offload, fills_ram=True),
    ]
    return [setup for setup in every if any(fnmatch(setup.name, p) for p in options.setups)]


def build(options: argparse.Namespace, device: torch.device) -> torch.nn.Module:
    config = LlamaConfig(
        vocab_size=options.vocabulary,
        hidden_size=options.width,
        intermediate_size=options.width * 11 // 4,
        num_hidden_layers=options.layers,
        num_attention_heads=max(options.width // 64, 1),
        num_key_value_heads=max(options.width // 512, 1),
        max_position_embeddings=options.length,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options.dtype)).train()


def counters(trainer: Trainer) -> tuple[int, int, int]:
    flushes = vendors.current().module.memory_stats()["num_alloc_retries"]
    report = trainer.session and trainer.session.report().device
    return (report.to_host_bytes, report.to_device_bytes, flushes) if report else (0, 0, flushes)


def take_steps(trainer: Trainer, batch: torch.Tensor, count: int, deadline: float) -> Outcome:
    """Fewer if the time runs out. If none is left after the warm-up, the last step counts."""
    seconds = []
    while len(seconds) < 2 or (len(seconds) < count and time.monotonic() < deadline):
        before, start = counters(trainer), time.perf_counter()
        loss = trainer.step(batch)
        vendors.current().module.synchronize()
        seconds.append(time.perf_counter() - start)
    moved = [now - then for now, then in zip(counters(trainer), before, strict=True)]
    if trainer.session:
        report = trainer.session.report().device
        peaks, margin_bytes = (report.peak_bytes, report.peak_reserved_bytes), report.margin_bytes
    else:
        peaks, margin_bytes = vendors.current().usage(batch.device)[1::2], 0
    median = statistics.median(seconds[WARM_UP_STEPS:] or seconds[-1:])
    return Outcome(median, *peaks, loss.item(), *moved, margin_bytes)


def measure(setup: Setup, options: argparse.Namespace, deadline: float) -> Outcome:
    device = vendors.current().current_device()
    gc.collect()
    vendors.current().module.empty_cache()
    vendors.current().usage(device)
    tokens = torch.Generator().manual_seed(0)
    batch = torch.randint(options.vocabulary, (options.rows, options.length), generator=tokens)
    try:
        with setup.trainer(functools.partial(build, options, device)) as trainer:
            return take_steps(trainer, batch.to(device), WARM_UP_STEPS + options.steps, deadline)
    except Exception as error:
        if setup.budget:
            raise
        raise Skipped(first_line(error)) from None


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def check_machine(setup: Setup, done: dict[str, Outcome], device_bytes: int) -> None:
    if setup.budget and budget_bytes(setup.budget, device_bytes) > device_bytes:
        raise Skipped(f"the device has only {format_size(device_bytes)}")
    if setup.fills_ram and PLAIN in done and done[PLAIN].peak_bytes > _native.memory_limit():
        raise Skipped(f"it may need {format_size(done[PLAIN].peak_bytes)} of RAM")


def budget_bytes(budget: Budget, device_bytes: int) -> int:
    return parse_size(budget.size, name="--budgets", whole_bytes=device_bytes)


def judge(
    outcome: Outcome, limit_bytes: int, target: Target | None, done: dict[str, Outcome]
) -> tuple[bool, str]:
    """A target whose rival has not run is left out."""
    is_coarse = limit_bytes < LEAST_BUDGET_FOR_RESERVE_BYTES
    if (outcome.peak_bytes if is_coarse else outcome.reserved_bytes) > limit_bytes:
        return False, "over its budget"
    if not (target and target.rival in done):
        return True, "within its budget"
    ratio = outcome.seconds / done[target.rival].seconds
    return ratio <= target.most_times, f"{ratio:.2f}x {target.rival}, for {target.most_times}x"


def cells(outcome: Outcome, plain: Outcome | None, *, is_ours: bool) -> list[str]:
    ours = (outcome.to_host_bytes, outcome.to_device_bytes, outcome.margin_bytes)
    return [
        format_size(outcome.peak_bytes),
        format_size(outcome.reserved_bytes),
        f"{outcome.seconds:.3f}",
        f"{outcome.seconds / plain.seconds:.2f}x" if plain else "",
        f"{outcome.loss:.4f}",
        *(format_size(size_bytes) if is_ours else "" for size_bytes in ours),
        str(outcome.flushes),
    ]


def print_row(name: str, figures: list[str], remark: str) -> None:
    blanks = [""] * (len(COLUMNS) - len(figures) - 2)
    print("|", " | ".join([name, *figures, *blanks, remark]), "|", flush=True)


def compare(options: argparse.Namespace, device_bytes: int) -> bool:
    """Whether all of Ebbtide's set-ups did what they should."""
    chosen, end = setups(options), time.monotonic() + options.seconds
    done: dict[str, Outcome] = {}
    all_are_met = True
    for index, setup in enumerate(chosen):
        now, figures, is_met, remark = time.monotonic(), [], True, ""
        try:
            check_machine(setup, done, device_bytes)
            if now > end:
                raise Skipped("no time is left")
            outcome = measure(setup, options, now + (end - now) / (len(chosen) - index))
        except Skipped as reason:
            remark = f"skipped: {reason}"
        except (ebbtide.Error, torch.OutOfMemoryError) as error:
            is_met, remark = False, f"**missed**: {first_line(error)}"
        else:
            done[setup.name] = outcome
            figures = cells(outcome, done.get(PLAIN), is_ours=bool(setup.budget))
            if budget := setup.budget:
                is_met, why = judge(
                    outcome, budget_bytes(budget, device_bytes), budget.target, done
                )
                remark = f"{'met' if is_met else '**missed**'}: {why}"
        print_row(f"`{setup.name}`", figures, remark)
        all_are_met &= is_met
    return all_are_met


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--setups", nargs="+", default=["*"], metavar="PATTERN", help="run only these")
    add("--budgets", nargs="+", metavar="SIZE", help="for the device, in place of the usual four")
    add("--mode", choices=["planned", "virtual", "host"], default="planned")
    add("--overlap", action="store_true", help="under every budget")
    add("--memory", default="80%", help="the budget for RAM")
    add("--folder", help="for swap files")
    add("--steps", type=int, default=5, help=f"after {WARM_UP_STEPS} that warm up")
    add("--seconds", type=float, default=360, help="that the set-ups share (default 360)")
    add("--probe", default="256MiB", help="the copy that measures the link")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    shape = {"width": 2048, "layers": 22, "vocabulary": 32000, "rows": 8, "length": 2048}
    for name, default in shape.items():
        add(f"--{name}", type=int, default=default)
    return parser.parse_args(arguments)


def main(arguments: list[str]) -> int | str:
    options = parse_options(arguments)
    vendor = vendors.current()
    try:
        device = vendor.current_device()
    except ebbtide.Error as error:
        return f"This benchmark needs {vendor.hardware}: {error}"
    name, device_bytes, _ = vendor.devices()[device.index]
    probe_bytes = parse_size(options.probe, name="--probe")
    link = _native.measure_link(vendor.driver, device.index, probe_bytes)
    print(f"{name}, PyTorch {torch.__version__}, {options.rows * options.length} tokens a step.")
    print(f"The link moves {link[0] / 1e9:.1f} GB/s to the host, {link[1] / 1e9:.1f} GB/s back.")
    if name == "Mock GPU":
        print("This is the rig, so every time is a model and no measurement.")
    print(f"\n| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}", flush=True)
    return int(not compare(options, device_bytes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
