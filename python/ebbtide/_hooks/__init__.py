"""Turns PyTorch's hooks into a memory's events."""
