# Sets `flags`, with which the rig compiles against the wheels that $python's PyTorch came with.
packages=$("$python" -c '
import importlib.util, pathlib
print(pathlib.Path(importlib.util.find_spec("torch").origin).parents[1])')
# NVIDIA's runtime wheel lacks the folder crt/, and Triton's has it.
flags=(-std=c++20 -isystem "$packages/torch/include" -isystem "$packages/nvidia/cu13/include"
    -idirafter "$packages/triton/backends/nvidia/include")
