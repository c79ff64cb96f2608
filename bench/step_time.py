"""Time whole training steps under any one budget, in turn with plain PyTorch.

    python bench/step_time.py gpt2 --allow-mib 1500
    python bench/step_time.py llama-325m --allow-mib 768 --overlap --save-step step

Each run is a fresh process. The budget is what that process holds after its imports, plus
--allow-mib, so that figures compare across PyTorch builds. Run nothing else meanwhile: the page
cache is measured for the whole machine.
"""

import argparse
import statistics
from dataclasses import replace

from runs import DEFAULT_FOLDER, WARM_UP_STEPS, Job, Outcome, run
from setups import PLAIN, WORKLOADS, Setup, budgeted
from sliced import run_sliced, sliced_ratio


def measure(setups: list[Setup], options: argparse.Namespace) -> list[Outcome]:
    details = options.steps, options.folder, options.verify, options.save_step
    jobs = [Job(WORKLOADS[options.model], setup, *details) for setup in setups]
    outcomes = run_sliced(jobs) if options.sliced else list(map(run, jobs))
    for setup, outcome in zip(setups, outcomes, strict=True):
        print(f"{setup.name:14}{outcome}", flush=True)
    return outcomes


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=WORKLOADS)
    parser.add_argument("--allow-mib", type=int, required=True)
    parser.add_argument("--overlap", action="store_true")
    parser.add_argument("--stock", action="store_true", help="keep plain's optimizer and clipping")
    parser.add_argument("--chunk-loss", action="store_true", help="compute the loss in slices")
    parser.add_argument("--compile", action="store_true", help="compile the model in both runs")
    parser.add_argument("--folder", default=DEFAULT_FOLDER, help="for swap files")
    parser.add_argument("--steps", type=int, default=5, help=f"the first {WARM_UP_STEPS} warm up")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--alone", action="store_true", help="for a model that plain cannot hold")
    parser.add_argument("--sliced", action="store_true", help="take turns five times a second")
    parser.add_argument("--verify", action="store_true", help="compare with a run with no session")
    parser.add_argument("--save-step", metavar="STEM", help="write STEM.json and STEM.svg")
    options = parser.parse_args()
    if options.steps <= WARM_UP_STEPS or options.rounds < 1:
        parser.error(f"give more than {WARM_UP_STEPS} steps, and at least one round")
    return options


def main() -> None:
    options = parse_options()
    ratios, plain = [], replace(PLAIN, compiled=options.compile)
    variant = {"stock": options.stock, "chunk_loss": options.chunk_loss, "compiled": plain.compiled}
    for _ in range(options.rounds):
        ours = replace(budgeted(options.allow_mib, overlap=options.overlap), **variant)
        paged, *rivals = measure([ours] if options.alone else [ours, plain], options)
        write_rate, read_rate = paged.disk_write_rate / 1e9, paged.disk_read_rate / 1e9
        print(f"the disk writes {write_rate:.1f} GB/s, and reads {read_rate:.1f} GB/s")
        ratios += [
            sliced_ratio(paged, rival) if options.sliced else paged.seconds / rival.seconds
            for rival in rivals
        ]
    if ratios:
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"step time against plain: {statistics.median(ratios):.2f}x (rounds: {each})")
    if options.verify:
        (resident,) = measure([Setup("no session", "ebbtide", **variant)], options)
        if (paged.losses, paged.weights) != (resident.losses, resident.weights):
            raise SystemExit("the budget changed the results")
        print("losses and weights are identical to those with no session")


if __name__ == "__main__":
    main()
