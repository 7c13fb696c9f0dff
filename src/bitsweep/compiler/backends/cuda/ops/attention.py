"""Causal attention over a key-value cache, for a fixed number of rows."""

from collections.abc import Iterator

import numpy as np
from tvm import tirx

from bitsweep.compiler.backends.algorithm import (
    Algorithm,
    Multiplier,
    Ranked,
    Signature,
)
from bitsweep.compiler.backends.cuda.gpu import Gpu
from bitsweep.compiler.backends.cuda.writer import QUAD, carrier, listed
from bitsweep.compiler.ir.attention import Attention
from bitsweep.compiler.ir.kernel import Choice, Operator
from bitsweep.compiler.ir.launch import CudaKernel
from bitsweep.compiler.ir.plain import PlainKernel, PlainOperator

TEMPLATE = "attention.cuh"
_THREADS = 256
_TILE = 2048
"""The positions whose scores are in shared memory at once."""


def positions(rows: int) -> tirx.PrimFunc:
    """The host has checked the tokens."""
    names = "tokens", "first", "checked", "positions"
    arguments = [(name, [1] if name == "first" else [1, rows], "int64") for name in names]
    return carrier(arguments, CudaKernel((), f"bs::positions_of({listed(*names)});", 1, rows))


class CachedAttention(Algorithm[Gpu, PlainKernel[Attention], Choice]):
    """It reads the queries, keys and values from one tensor."""

    operator = Attention

    def multiplier(self, kernel: PlainKernel[Attention]) -> Multiplier:
        return Multiplier("float32 multiply-add", kind="fp32")

    def refusal(self, op: Operator | PlainOperator) -> str | None:
        assert isinstance(op, Attention)
        is_plain = (
            op.heads == op.key_heads and op.size == op.value_size and not op.size % self.block
        )
        if is_plain and not (op.window or op.softcap) and np.isclose(op.scale, op.size**-0.5):
            return None
        return (
            "CUDA's attention has no grouped queries, window, cap or scale of its own, and needs "
            f"heads whose size is a multiple of {self.block}"
        )

    def choices(self, kernel: PlainKernel[Attention]) -> Iterator[Ranked[Choice]]:
        if kernel.state and not self.refusal(kernel.op):
            yield 1, Choice(self.name)

    def function(
        self, signature: Signature[PlainKernel[Attention]], choice: Choice
    ) -> tirx.PrimFunc:
        cache_shape, rows = signature.kernel.state or (), signature.kernel.forms[0][1]
        _, _, heads, capacity, size = cache_shape
        arguments = [
            ("projected", [1, rows, 3 * heads * size], "float32"),
            ("positions", [1, rows], "int64"),
            ("layer", [1], "int32"),
            ("cache", cache_shape, "float32"),
            ("mixed", [1, rows, heads * size], "float32"),
        ]
        names = listed(*(name for name, _, _ in arguments))
        tile = min(capacity, _TILE)
        body = f"bs::cached_attention<{listed(heads, size, capacity, tile, _THREADS)}>({names});"
        shared = 4 * (QUAD * _THREADS + tile)
        return carrier(arguments, CudaKernel((), body, heads * rows, _THREADS, shared))
