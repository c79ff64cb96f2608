"""The options and the text that these examples share."""

import argparse
from pathlib import Path
from typing import Any

import torch


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("output", type=Path, help="the folder for checkpoints")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=4)
    return parser.parse_args()


def training_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """For transformers' Trainer and its subclasses."""
    return {
        "output_dir": str(options.output),
        "max_steps": options.steps,
        "per_device_train_batch_size": 2,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_steps": 2,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
    }


def has_checkpoint(options: argparse.Namespace) -> bool:
    return any(options.output.glob("checkpoint-*"))


def passages(count: int = 32, words: int = 24) -> list[str]:
    text = (Path(__file__).parents[1] / "opticks.txt").read_text().split()
    return [" ".join(text[i * words : (i + 1) * words]) for i in range(count)]
