"""The loss of `make demo`'s job with 32 and with 8 bits of optimizer state, as a table.

    python bench/state_bits.py --model distilbert/distilgpt2 --steps 200

It takes the options of examples/finetune.py. Both runs see the same batches and the same dropout.
There is no session, since a budget changes no bit.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import ebbtide
import torch

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import finetune

ROWS = 10


def losses(arguments: argparse.Namespace, state_bits: int) -> Iterator[float]:
    torch.manual_seed(0)
    model, tokens = finetune.load(arguments.model, finetune.read_text(arguments.text))
    windows = torch.tensor(tokens).unfold(0, arguments.length, 1)
    optimizer = ebbtide.AdamW(model.train().parameters(), lr=arguments.lr, state_bits=state_bits)
    for _ in range(arguments.steps):
        batch = windows[torch.randint(len(windows), (arguments.batch_size,))]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def print_table(wide: list[float], narrow: list[float]) -> None:
    """The mean over each tenth of the run, and then the last step alone."""
    count = len(wide)
    length = max(count // ROWS, 1)
    spans = [(first, min(first + length, count)) for first in range(0, count, length)]
    print("| Steps | 32 bits | 8 bits | Difference |\n|---|---|---|---|")
    for first, end in [*spans, (count - 1, count)]:
        a, b = (statistics.mean(curve[first:end]) for curve in (wide, narrow))
        steps = f"{first + 1} to {end}" if end > first + 1 else end
        print(f"| {steps} | {a:.4f} | {b:.4f} | {b / a - 1:+.2%} |")


if __name__ == "__main__":
    options = finetune.parse_arguments()
    print_table(list(losses(options, 32)), list(losses(options, 8)))
