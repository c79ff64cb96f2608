#!/usr/bin/env bash
# Runs clang-tidy on the mock. It leaves out operators.cpp: PyTorch's headers would take minutes.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
source tests/rig/flags.sh

if [ ! -e "$packages/nvidia/cu13/include/cuda.h" ]; then
    echo "skipped the rig: it needs a CUDA 13 wheel of PyTorch"
    exit
fi
# The functions that it defines are declared in NVIDIA's headers, with parameters named their way.
clang-tidy --quiet --checks=-readability-inconsistent-declaration-parameter-name \
    tests/rig/mock/*.cpp -- "${flags[@]}"
