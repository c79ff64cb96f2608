#!/usr/bin/env bash
# Holds the back ends' declarations against the headers in the vendors' wheels:
# declarations.sh PYTHON FOLDER, where FOLDER has torch-npu's wheel and PYTHON has PyTorch.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$1
packages=$("$python" -c '
import importlib.util, pathlib
print(pathlib.Path(importlib.util.find_spec("torch").origin).parents[1])')
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
compile() { "${CC:-cc}" -std=c11 -Wall -Werror -Isrc "$@"; }

"$python" - "$2"/torch_npu-*.whl "$work" <<'END'
import sys, zipfile
wheel = zipfile.ZipFile(sys.argv[1])
wheel.extractall(sys.argv[2], [n for n in wheel.namelist() if n.startswith("torch_npu/include/acl/")])
END
compile -isystem "$work/torch_npu/include" tests/vendors/acl_declarations.c -o "$work/acl"
"$work/acl"
echo "ACL: the declarations are those of acl_rt.h"

# PyTorch's wheels for GPUs bring these two along.
hip=$packages/triton/backends/amd/include
if [ -d "$hip" ]; then
    compile -isystem "$hip" -fsyntax-only tests/vendors/hip_declarations.c
    echo "HIP: the declarations are those of hip_runtime_api.h"
else
    echo "skipped HIP: $python has no Triton"
fi
cuda=$packages/nvidia/cu13/include
if [ -e "$cuda/cuda.h" ]; then
    compile -isystem "$cuda" -Iinclude -Itests/c -DEBB_HAS_CUDA_H -fsyntax-only \
        tests/c/driver/test_cuda_declarations.c
    echo "CUDA: the declarations are those of cuda.h"
else
    echo "skipped CUDA: $python has no CUDA 13 wheel of PyTorch"
fi
