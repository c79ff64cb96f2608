"""Training on a CUDA device: PyTorch's side of the device runtime in src/memory/device."""
