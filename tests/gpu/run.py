"""Runs the cases of this folder on a GPU: all, or those whose names contain a given word."""

import gc
import os
import sys
import time
import traceback

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ.setdefault("HF_HUB_OFFLINE", "1")

import ebbtide
import torch
from ebbtide._device import vendors
from gpu_training import device, gpu
from registry import all_cases


def run_cases(cases):
    """Returns how many failed."""
    failures = 0
    for name, case in cases.items():
        print(name, end=" ", flush=True)
        start = time.perf_counter()
        try:
            case()
        except Exception:
            failures += 1
            print(f"FAILED\n{traceback.format_exc()}", flush=True)
        else:
            print(f"ok ({time.perf_counter() - start:.1f} s)", flush=True)
        gc.collect()  # what one case leaves on the device would count against the next
    print(f"{len(cases) - failures} passed, {failures} failed")
    return failures


def main(words):
    try:
        name = gpu.get_device_name(device())
    except ebbtide.Error as error:
        return f"These tests need {vendors.current().hardware}: {error}"
    print(f"{name}, PyTorch {torch.__version__}")
    # Or two plain runs would differ.
    torch.use_deterministic_algorithms(True)
    every = all_cases()
    chosen = {n: case for n, case in every.items() if not words or any(w in n for w in words)}
    return int(run_cases(chosen) > 0) if chosen else f"No case matches {words}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
