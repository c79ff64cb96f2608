"""These tests run on the rig, in a process of their own: `make test-rig`."""

import gc
import importlib
import os
import sys
from pathlib import Path

import pytest
import torch
from ebbtide._device import memory

ROOT = Path(__file__).parents[3]
IS_ON_RIG = "RIG_OPERATORS" in os.environ

sys.path += [str(ROOT / "tests/gpu"), str(ROOT / "bench")]
pytest.register_assert_rewrite("gpu_training", *(p.stem for p in ROOT.glob("tests/gpu/*_cases.py")))
collect_ignore_glob = [] if IS_ON_RIG else ["test_*.py"]


@pytest.fixture(autouse=True)
def _small_and_tidy(monkeypatch):
    """Scales the models and the scheduler's sizes down. A test fails if it leaves memory pinned."""
    rig, training = map(importlib.import_module, ("rig", "gpu_training"))
    monkeypatch.setattr(memory, "SMALLEST_BYTES", 4 << 10)
    monkeypatch.setattr(memory, "SEGMENT_BYTES", 32 << 10)
    monkeypatch.setattr(training, "scale", training.TINY)
    torch.set_num_threads(1)
    before = rig.counters()["pinned_bytes"], torch.cuda.memory_allocated()
    yield
    for name in ("last_exc", "last_value", "last_traceback"):  # where pytest keeps a failure
        vars(sys).pop(name, None)
    if (rig.counters()["pinned_bytes"], torch.cuda.memory_allocated()) != before:
        gc.collect()  # what one test leaves on the device would count against the next
    by_pytorch = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    assert rig.counters()["pinned_bytes"] <= by_pytorch
