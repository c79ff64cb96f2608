"""Training on the CPU: PyTorch's side of src/memory/ram."""
