"""The innermost loops of the CPU's kernels, for each number format and instruction set."""
