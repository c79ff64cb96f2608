#!/usr/bin/env python3
"""Time a training step of transformers' MoE models with our experts and with the stock ones.

    python bench/experts.py [--model mixtral] [--dtype bfloat16] [--layers 2] [--turns 7]

One model serves all contenders. They take turns, and each figure is the median of its turns. The
rival is `grouped_mm`, which transformers picks for training. --rivals can add the slower `eager`,
and `batched_mm`, which copies an expert for each token. --memory puts all of them under a session.
"""

import argparse
import contextlib
import random
import statistics
import time

import ebbtide.hf  # it registers the implementation
import torch
import transformers

OURS = "ebbtide"
VOCABULARY = 8192
MODELS = {
    "mixtral": {"intermediate_size": 1536, "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {"moe_intermediate_size": 256, "num_experts": 64, "num_experts_per_tok": 8},
}


def race(
    kind: str, arguments: argparse.Namespace, session: ebbtide.Session | None
) -> dict[str, float]:
    """The seconds of each contender's step."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        hidden_size=768,
        num_hidden_layers=arguments.layers,
        num_attention_heads=12,
        num_key_value_heads=12,
        use_cache=False,
        **MODELS[kind],
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=arguments.dtype)
    model.to(arguments.device).train()
    # With no change to the weights, every turn has the same routing.
    optimizer = ebbtide.AdamW(model.parameters(), lr=0)
    if session:
        session.attach(model, optimizer)
    tokens = torch.randint(VOCABULARY, (2, arguments.tokens // 2), device=arguments.device)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    seconds: dict[str, list[float]] = {name: [] for name in (OURS, *arguments.rivals)}
    for turn in range(-1, arguments.turns):
        for name in random.Random(turn).sample(list(seconds), len(seconds)):
            model.set_experts_implementation(name)
            start = clock()
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()  # which waits for a GPU
            if turn >= 0:
                seconds[name].append(clock() - start)
    return {name: statistics.median(samples) for name, samples in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, nargs="+", default=list(MODELS))
    parser.add_argument("--rivals", nargs="+", default=["grouped_mm"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--memory", help="a session's budget, such as 8GiB")
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall clock")
    for name, default in {"layers": 2, "tokens": 1024, "turns": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    for kind in arguments.model:
        print(f"== {kind}: {arguments.dtype}, {torch.get_num_threads()} threads")
        opened = ebbtide.Session(arguments.memory) if arguments.memory else contextlib.nullcontext()
        with opened as session:
            medians = race(kind, arguments, session)
        for name, median in medians.items():
            print(f"  {name:<12}{median:8.3f} s{median / medians[OURS]:8.2f}x", flush=True)


if __name__ == "__main__":
    main()
