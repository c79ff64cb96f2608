"""The ways to train on a GPU that gpu_step_time.py compares. Each is a context for its steps."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import ebbtide
import torch
import torch.distributed as dist
from ebbtide._device import vendors

LR = 1e-4
MAX_NORM = 1.0

Build = Callable[[], Any]  # makes the model, on the device


@dataclass
class Trainer:
    model: torch.nn.Module
    optimizer: Any
    clip: Callable[[], object] = lambda: None
    around_forward: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
    session: ebbtide.Session | None = None

    def step(self, batch: torch.Tensor) -> torch.Tensor:
        with self.around_forward():
            loss = self.model(batch, labels=batch).loss
        loss.backward()
        self.clip()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def _stock(model: torch.nn.Module) -> Trainer:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)
    weights = list(model.parameters())
    return Trainer(model, optimizer, lambda: torch.nn.utils.clip_grad_norm_(weights, MAX_NORM))


@contextlib.contextmanager
def plain(build: Build) -> Iterator[Trainer]:
    yield _stock(build())


@contextlib.contextmanager
def checkpointing(build: Build) -> Iterator[Trainer]:
    model = build()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    yield _stock(model)


@contextlib.contextmanager
def save_on_cpu(build: Build) -> Iterator[Trainer]:
    trainer = _stock(build())
    trainer.around_forward = lambda: torch.autograd.graph.save_on_cpu(pin_memory=True)
    yield trainer


@contextlib.contextmanager
def torchao_offload(build: Build) -> Iterator[Trainer]:
    """It moves each gradient to the CPU as that is made, and so cannot clip."""
    from torchao.optim import CPUOffloadOptimizer

    model = build()
    options = {"offload_gradients": True, "lr": LR, "fused": True}
    yield Trainer(model, CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, **options))


@contextlib.contextmanager
def fsdp2_offload(build: Build) -> Iterator[Trainer]:
    """One rank, on loopback."""
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    kind = vendors.current().device_type
    backends = f"cpu:gloo,{kind}:{dist.get_default_backend_for_device(kind)}"
    loopback = {f"{name}_SOCKET_IFNAME": "lo" for name in ("GLOO", "NCCL", "HCCL")}
    with patch.dict(os.environ, loopback):
        dist.init_process_group(backends, store=dist.HashStore(), rank=0, world_size=1)
        try:
            model = build()
            for part in (*model.model.layers, model):
                fully_shard(part, offload_policy=CPUOffloadPolicy())
            yield _stock(model)
        finally:
            dist.destroy_process_group()


@contextlib.contextmanager
def budgeted(
    build: Build, session_options: dict[str, Any], policy: ebbtide.Policy, *, overlap: bool
) -> Iterator[Trainer]:
    with ebbtide.Session(**session_options) as session:
        model = build()
        optimizer = ebbtide.AdamW(model.parameters(), lr=LR, overlap=overlap)
        session.attach(model, optimizer, policy=policy)
        trainer = Trainer(model, optimizer, session=session)
        trainer.clip = lambda: trainer.optimizer.clip_grad_norm_(MAX_NORM)
        del model, optimizer
        yield trainer
        trainer.optimizer.wait()
        vars(trainer).clear()  # or closing would bring the tensors back
