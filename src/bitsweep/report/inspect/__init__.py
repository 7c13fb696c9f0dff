"""Tables of kernels: those of a compiled run, and those in TorchInductor's dump."""
