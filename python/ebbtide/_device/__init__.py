"""Training on a CUDA device: PyTorch's side of src/memory/device."""
