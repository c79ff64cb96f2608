"""One training run, in this process, and what it cost."""

import hashlib
import importlib
import os
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ebbtide
import torch
import transformers
from ebbtide import _native
from runs import Job, Outcome
from setups import Workload

MIB = 1 << 20
LR = 1e-4
MAX_NORM = 1.0


@dataclass
class Trainer:
    forward: Callable[..., Any]
    learn: Callable[[torch.Tensor], None]  # from the loss to the next step's weights


def proc_number(file: str, row: str) -> int:
    return int(Path("/proc", file).read_text().split(f"\n{row}:")[1].split()[0])


def proc_mib(file: str, row: str) -> int:
    return proc_number(file, row) // 1024


def disk_bytes() -> tuple[int, int]:
    return proc_number("self/io", "read_bytes"), proc_number("self/io", "write_bytes")


def stolen_seconds() -> float:
    ticks = int(Path("/proc/stat").read_text().split()[8])
    return ticks / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1)


def watch_page_cache(outcome: Outcome, level_mib: int, stop: threading.Event) -> None:
    while not stop.wait(0.1):
        growth_mib = proc_mib("meminfo", "Cached") - level_mib
        outcome.cache_growth_mib = max(outcome.cache_growth_mib, growth_mib)


def with_pytorch(model: torch.nn.Module) -> Trainer:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)

    def learn(loss: torch.Tensor) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()

    return Trainer(model, learn)


def with_ebbtide(model: torch.nn.Module, job: Job, session: ebbtide.Session | None) -> Trainer:
    setup = job.setup
    optimizer = ebbtide.AdamW(
        model.parameters(),
        lr=LR,
        overlap=setup.overlap,
        in_backward=setup.in_backward,
        state_bits=setup.state_bits,
    )
    if session:
        session.attach(model, optimizer)

    def learn(loss: torch.Tensor) -> None:
        loss.backward()
        if not setup.in_backward:
            optimizer.clip_grad_norm_(MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()

    return Trainer(model, learn)


def with_deepspeed(model: torch.nn.Module, job: Job, folder: str) -> Trainer:
    import zero3

    engine = zero3.make_engine(model, job.setup.zero3, folder, LR)

    def learn(loss: torch.Tensor) -> None:
        engine.backward(loss)
        engine.step()

    return Trainer(engine, learn)


def make_trainer(
    model: torch.nn.Module, job: Job, session: ebbtide.Session | None, folder: str
) -> Trainer:
    if job.setup.recompute:
        # In fp32, ZeRO-3 works only with the reentrant kind.
        model.gradient_checkpointing_enable({"use_reentrant": job.setup.system == "deepspeed"})
    if job.setup.system == "deepspeed":
        return with_deepspeed(model, job, folder)
    if job.setup.chunk_loss:
        ebbtide.hf.chunk_loss(model)
    if job.setup.compiled:
        model.compile()
    is_stock = job.setup.system == "pytorch" or job.setup.stock
    return with_pytorch(model) if is_stock else with_ebbtide(model, job, session)


def take_steps(
    trainer: Trainer, job: Job, vocabulary: int, outcome: Outcome, between_steps: Callable[[], None]
) -> None:
    tokens = torch.Generator().manual_seed(0)
    between_steps()
    for _ in range(job.steps):
        (read_before, written_before), stolen_before = disk_bytes(), stolen_seconds()
        start = time.perf_counter()
        batch = torch.randint(vocabulary, job.workload.batch_shape, generator=tokens)
        loss = trainer.forward(batch, labels=batch, use_cache=False).loss
        trainer.learn(loss)
        outcome.losses.append(loss.item())
        outcome.step_seconds.append(time.perf_counter() - start)
        read, written = disk_bytes()
        outcome.read_bytes, outcome.written_bytes = read - read_before, written - written_before
        outcome.stolen_seconds = stolen_seconds() - stolen_before
        between_steps()


def digest(model: torch.nn.Module) -> str:
    weights = hashlib.sha256()
    for weight in model.state_dict().values():
        weights.update(weight.numpy())
    return weights.hexdigest()[:12]


def architecture(workload: Workload) -> tuple[type, Any]:
    """A model's class and its configuration. This imports what the model needs."""
    config = transformers.AutoConfig.for_model(workload.kind, **workload.config)
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config


def train(job: Job, between_steps: Callable[[], None] = lambda: None) -> Outcome:
    transformers.logging.set_verbosity_error()
    model_class, config = architecture(job.workload)
    if job.setup.system == "deepspeed":
        importlib.import_module("zero3")  # its imports are not held against it either
    outcome, stop = Outcome(imports_mib=proc_mib("self/status", "VmRSS")), threading.Event()
    watch = (outcome, proc_mib("meminfo", "Cached"), stop)

    with tempfile.TemporaryDirectory(dir=job.folder) as folder:
        session = None
        if job.setup.allow_mib:
            budget_mib = outcome.imports_mib + job.setup.allow_mib
            engine = "threads" if job.slow_disk_rate else "auto"
            session = ebbtide.Session(budget_mib * MIB, path=job.folder, io_engine=engine)
        torch.manual_seed(0)
        model = model_class(config).train()
        trainer = make_trainer(model, job, session, folder)

        threading.Thread(target=watch_page_cache, args=watch, daemon=True).start()
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
        take_steps(trainer, job, config.vocab_size, outcome, between_steps)
        outcome.peak_mib = proc_mib("self/status", "VmHWM") - outcome.imports_mib
        stop.set()

    outcome.slow_disk_rate = job.slow_disk_rate
    if session and not job.slow_disk_rate:
        *_, outcome.disk_write_rate, outcome.disk_read_rate = _native.examine_folder(
            os.fsencode(job.folder)
        )
    if session and job.save_step:
        session.save_trace(f"{job.save_step}.json")
        session.save_picture(f"{job.save_step}.svg")
    if job.digests_weights:
        outcome.weights = digest(model)
    return outcome
