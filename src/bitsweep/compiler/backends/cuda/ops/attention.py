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


def positions(sequences: int, rows: int, tokens: int) -> tirx.PrimFunc:
    """The host has checked the tokens."""
    arguments = [
        ("tokens", [rows, tokens], "int64"),
        ("first", [sequences], "int64"),
        ("checked", [rows, tokens], "int64"),
        ("positions", [rows, tokens], "int64"),
        ("sequences", [rows], "int64"),
    ]
    names = listed(*(name for name, _, _ in arguments))
    body = f"bs::positions_of<{listed(sequences, tokens)}>({names});"
    return carrier(arguments, CudaKernel((), body, rows, tokens))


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
        cache_shape, (rows, tokens, _) = signature.kernel.state or (), signature.kernel.forms[0]
        *_, layers, _, heads, capacity, size = cache_shape
        arguments = [
            ("projected", [rows, tokens, 3 * heads * size], "float32"),
            ("positions", [rows, tokens], "int64"),
            ("sequences", [rows], "int64"),
            ("layer", [1], "int32"),
            ("cache", cache_shape, "float32"),
            ("mixed", [rows, tokens, heads * size], "float32"),
        ]
        names = listed(*(name for name, _, _ in arguments))
        tile = min(capacity, _TILE)
        sizes = listed(layers, heads, size, capacity, tokens, tile, _THREADS)
        body, shared = f"bs::cached_attention<{sizes}>({names});", 4 * (QUAD * _THREADS + tile)
        return carrier(arguments, CudaKernel((), body, heads * rows * tokens, _THREADS, shared))
