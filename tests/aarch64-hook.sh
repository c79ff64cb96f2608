#!/bin/sh
# Checks the allocator hook against the libc10.so of PyTorch's wheel for AArch64, under emulation.
# CI does not run this, since it downloads that wheel. Needs what neon.sh needs, and pip.
#
#     tests/aarch64-hook.sh [TORCH_VERSION]
set -eu
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
compiler=aarch64-linux-gnu-gcc
build=${BUILD:-build/aarch64}
wheels=$build/torch-${1:-latest}

if [ ! -f "$wheels/torch/lib/libc10.so" ]; then
    $python -m pip download --quiet --no-deps --only-binary=:all: \
        --platform manylinux_2_28_aarch64 --dest "$wheels" "torch${1:+==$1}"
    $python -c 'import sys, zipfile
zipfile.ZipFile(sys.argv[1]).extract("torch/lib/libc10.so", sys.argv[2])' "$wheels"/*.whl "$wheels"
    rm "$wheels"/*.whl
fi

# An empty search path keeps pkg-config from offering the host's libraries.
export PKG_CONFIG_LIBDIR=/nonexistent
cmake -S . -B "$build" -G Ninja --log-level=WARNING -DEBB_WERROR=ON \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=$compiler
cmake --build "$build" --target ebbtide_static
$compiler -std=c11 -O2 -fopenmp -D_GNU_SOURCE -Iinclude -Isrc tests/c/hook/check_hook.c \
    "$build/libebbtide.a" -lm -o "$wheels/check_hook"

cd "$wheels"
qemu-aarch64 -L /usr/aarch64-linux-gnu ./check_hook torch/lib/libc10.so
