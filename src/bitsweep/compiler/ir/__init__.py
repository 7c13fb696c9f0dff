"""Relax graphs, and the kernels and layouts in them, as the passes see them."""
