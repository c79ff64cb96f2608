"""Training on a device: PyTorch's side of src/memory/device."""
