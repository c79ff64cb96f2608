"""The memory of a model that computes on the CPU."""
