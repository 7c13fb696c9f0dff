"""CUDA libraries: on a GPU, or with their kernels emulated on this CPU."""
