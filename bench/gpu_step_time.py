"""Time a 1.1B Llama in bf16 on a GPU, with no session and within shares of that run's peak.

    make bench-gpu
    make bench-gpu ARGS='--shares 0.5 --mode virtual --overlap'

The target for each share is to keep the budget, in at most 1.1 times the larger of the plain step's
time and the time that the moved bytes need on the link, which is measured first. The link carries
both directions at once, so that is the time of the busier one. The exit status is 1 if a target is
missed. The weights are random, and nothing is downloaded.
"""

import argparse
import contextlib
import gc
import statistics
import sys
import time
from dataclasses import dataclass

import ebbtide
import torch
from ebbtide import _native
from ebbtide._base.sizes import format_size, parse_size
from ebbtide._device import cuda
from transformers import AutoModelForCausalLM, LlamaConfig

ALLOWANCE = 1.1
# The first step has no plan and makes the optimizer's state; the next ones fill the pinned pool.
WARM_UP_STEPS = 3


@dataclass
class Outcome:
    seconds: float
    peak_bytes: int
    loss: float
    to_host_bytes: float = 0  #: in one step
    to_device_bytes: float = 0
    report: object = None


def build(options, device):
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
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options.dtype))


def timed_steps(count, model, optimizer, batch):
    """The seconds of each, and the last loss."""
    seconds = []
    for _ in range(count):
        start = time.perf_counter()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize(batch.device)
        seconds.append(time.perf_counter() - start)
    return seconds, loss.item()


def measure(options, device, budget_bytes=None):
    gc.collect()
    cuda.usage(device)
    with contextlib.ExitStack() as afterwards:
        session = budget_bytes and afterwards.enter_context(
            ebbtide.Session(options.memory, device_memory=budget_bytes, path=options.folder)
        )
        model = build(options, device)
        optimizer = ebbtide.AdamW(model.parameters(), lr=1e-4, overlap=options.overlap)
        if session:
            session.attach(model, optimizer, policy=ebbtide.Policy(optimizer_mode=options.mode))
        batch = torch.randint(options.vocabulary, (options.rows, options.length), device=device)
        timed_steps(WARM_UP_STEPS, model, optimizer, batch)
        before = session and session.report().device
        seconds, loss = timed_steps(options.steps, model, optimizer, batch)
        if not session:
            return Outcome(statistics.median(seconds), cuda.usage(device)[1], loss)
        report = session.report()
        optimizer.wait()
        del model, optimizer  # or closing would bring them back
        return Outcome(
            statistics.median(seconds),
            report.device.peak_bytes,
            loss,
            (report.device.to_host_bytes - before.to_host_bytes) / options.steps,
            (report.device.to_device_bytes - before.to_device_bytes) / options.steps,
            report,
        )


def target_seconds(plain, outcome, link):
    moved = (outcome.to_host_bytes, outcome.to_device_bytes)
    return ALLOWANCE * max(plain.seconds, *(b / rate for b, rate in zip(moved, link, strict=True)))


def meets_target(options, device, share, plain, link):
    budget_bytes = int(share * plain.peak_bytes)
    print(f"\n{share:.0%} of the plain peak: {format_size(budget_bytes)}", flush=True)
    try:
        outcome = measure(options, device, budget_bytes)
    except ebbtide.BudgetError as error:
        print(f"MISSED: {error}")
        return False
    target = target_seconds(plain, outcome, link)
    is_met = outcome.peak_bytes <= budget_bytes and outcome.seconds <= target
    print(outcome.report)
    print(
        f"{'met' if is_met else 'MISSED'}: {outcome.seconds:.3f} s a step against {target:.3f} s, "
        f"peak {format_size(outcome.peak_bytes)}, loss {outcome.loss:.4f}; each step moves "
        f"{format_size(int(outcome.to_host_bytes))} to the host and "
        f"{format_size(int(outcome.to_device_bytes))} back",
        flush=True,
    )
    return is_met


def parse_options(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shares", type=float, nargs="+", default=[0.9, 0.75, 0.5])
    parser.add_argument("--mode", choices=["planned", "virtual", "host"], default="planned")
    parser.add_argument("--overlap", action="store_true")
    parser.add_argument("--memory", default="80%", help="the budget for RAM")
    parser.add_argument("--folder", help="for swap files")
    parser.add_argument("--steps", type=int, default=7, help=f"after {WARM_UP_STEPS} that warm up")
    parser.add_argument("--probe", default="256MiB", help="the copy that measures the link")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    shape = {"width": 2048, "layers": 22, "vocabulary": 32000, "rows": 8, "length": 2048}
    for name, default in shape.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args(arguments)


def main(arguments):
    options = parse_options(arguments)
    try:
        device = cuda.current_device()
    except ebbtide.Error as error:
        return f"This benchmark needs an NVIDIA GPU: {error}"
    name = _native.cuda_devices(cuda.SYSTEM_DRIVER)[device.index][0]
    probe_bytes = parse_size(options.probe, name="--probe")
    link = _native.measure_link(cuda.SYSTEM_DRIVER, device.index, probe_bytes)
    print(f"{name}, PyTorch {torch.__version__}, {options.rows * options.length} tokens a step")
    print(f"link: {link[0] / 1e9:.1f} GB/s to the host, {link[1] / 1e9:.1f} GB/s back", flush=True)
    plain = measure(options, device)
    print(
        f"plain: {plain.seconds:.3f} s a step, peak {format_size(plain.peak_bytes)}, "
        f"loss {plain.loss:.4f}"
    )
    met = [meets_target(options, device, share, plain, link) for share in options.shares]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
