"""Causal attention over a key-value cache, for a fixed number of rows."""

from tvm import tirx

from bitsweep.compiler.backends.cuda.writer import QUAD, carrier, listed
from bitsweep.compiler.ir.launch import CudaKernel
from bitsweep.results.decoder import Decoder

TEMPLATE = "attention.cuh"
_THREADS = 256
_TILE = 2048
"""The positions whose scores are in shared memory at once."""


def positions(rows: int) -> tirx.PrimFunc:
    """The host has checked the tokens."""
    names = "tokens", "first", "checked", "positions"
    arguments = [(name, [1] if name == "first" else [1, rows], "int64") for name in names]
    return carrier(arguments, CudaKernel((), f"bs::positions_of({listed(*names)});", 1, rows))


def cached_attention(decoder: Decoder, rows: int) -> tirx.PrimFunc:
    _, _, heads, capacity, size = decoder.cache_shape
    arguments = [
        ("projected", [1, rows, 3 * heads * size], "float32"),
        ("positions", [1, rows], "int64"),
        ("layer", [1], "int32"),
        ("cache", decoder.cache_shape, "float32"),
        ("mixed", [1, rows, heads * size], "float32"),
    ]
    names = listed(*(name for name, _, _ in arguments))
    tile = min(capacity, _TILE)
    body = f"bs::cached_attention<{listed(heads, size, capacity, tile, _THREADS)}>({names});"
    shared = 4 * (QUAD * _THREADS + tile)
    return carrier(arguments, CudaKernel((), body, heads * rows, _THREADS, shared))
