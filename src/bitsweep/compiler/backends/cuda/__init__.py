"""Kernels for CUDA, on the same blocked tensors as those for the CPU."""
