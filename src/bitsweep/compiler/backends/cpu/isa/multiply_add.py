"""What a kernel needs to know of an instruction set, and of its multiply-accumulates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.algorithm import Multiplier

MultiplyAdd = Callable[[Expr, Expr, Expr], Expr]
"""From the sum so far, the activations and the weights, to the new sum."""
Tile = list[list[V.Register]]
"""Accumulators, by pixel and then by vector of output channels."""


@dataclass(frozen=True)
class InstructionSet:
    """`lanes` counts 32-bit elements. The fields after `registers` name LLVM intrinsics.

    `byte_dot` adds four uint8 x int8 products to an int32. `byte_pairs` adds two of them into a
    saturating int16. `word_pairs` adds two int16 products into an int32, and `word_dot` adds them
    to one. `bfloat_dot` adds two bfloat16 products to a float32. `byte_sign` gives bytes the signs
    of others.

    Arm's: `signed_dot` adds four int8 x int8 products. `byte_matrix` multiplies two rows of eight
    uint8 by two of int8, and `signed_matrix` int8 by int8.
    `widening` multiplies int8 into int16, and then adds pairs into int32.
    `count_pairs` add neighbouring bytes, and then neighbouring halves onto a sum.
    A set that `rounds` can convert a vector of floats to the nearest integers, and one that
    `counts_bits` has a population count of whole lanes.
    `int8` makes its own multiply-add of bytes, if it has one that is exact for any weights.
    """

    name: str
    features: tuple[str, ...]
    lanes: int
    registers: int
    byte_dot: str | None = None
    byte_pairs: str | None = None
    byte_sign: str | None = None
    signed_matrix: str | None = None
    word_pairs: str | None = None
    word_dot: str | None = None
    bfloat_dot: str | None = None
    signed_dot: str | None = None
    byte_matrix: str | None = None
    widening: tuple[str, str] | None = None
    count_pairs: tuple[str, str] | None = None
    rounds: bool = True
    counts_bits: bool = False
    int8: Callable[[InstructionSet], Arithmetic] | None = None


@dataclass(frozen=True)
class Arithmetic(Multiplier):
    """One step multiplies `depth` neighbouring activations into each lane of an accumulator.

    It needs `scratch` registers beside its operands, takes `cost` times as long as a fused
    multiply-add, and hides its latency with `pipeline` independent accumulators. Each of those
    takes `spread` registers, which `total` then joins. It works on `together` pixels at once.
    """

    lanes: int
    depth: int
    accumulator: str
    activation: Callable[[Buffer, V.Index], Expr]
    weight: Callable[[Buffer, V.Index], Expr]
    multiply_add: MultiplyAdd
    scratch: int = 0
    cost: float = 1.0
    pipeline: int = 10
    spread: int = 1
    total: Callable[[Expr], Expr] | None = None
    together: int = 1

    def add_product(self, register: V.Register, x: Expr, w: Expr) -> None:
        total = self.multiply_add(register.get(), x, w)
        register.set(_fenced(total) if self.scratch and self.accumulator != "int64" else total)

    def step(
        self, tile: Tile, x: Buffer, x_offsets: Sequence[V.Index], w: Buffer, w_offset: V.Index
    ) -> None:
        """tile[pixel][vector] += x[pixel] * w[vector], holding the shorter side in registers."""
        pixels, vectors = range(len(tile)), range(len(tile[0]))

        def activation(pixel: int) -> Expr:
            return V.held(self.activation(x, x_offsets[pixel]))

        def weight(vector: int) -> Expr:
            return V.held(self.weight(w, w_offset + vector * self.lanes * self.depth))

        if len(vectors) <= len(pixels):
            kept = [weight(v) for v in vectors]
            for p in pixels:
                streamed = activation(p)
                for v in vectors:
                    self.add_product(tile[p][v], streamed, kept[v])
        else:
            kept = [activation(p) for p in pixels]
            for v in vectors:
                streamed = weight(v)
                for p in pixels:
                    self.add_product(tile[p][v], kept[p], streamed)

    def interleave(self, tile: Tile) -> None:
        """Between the order of a tile's sums in `step` and the plain one, either way."""


def _fenced(total: Expr) -> Expr:
    """Keeps LLVM from regrouping an unrolled chain of integer sums, which would spill registers."""
    element, lanes = V.element_and_lanes(total)
    floats = f"float32x{lanes * np.dtype(element).itemsize // 4}"
    as_floats = tirx.reinterpret(floats, total)
    fenced = tirx.call_llvm_pure_intrin(floats, "llvm.arithmetic.fence", as_floats)
    return tirx.reinterpret(f"{element}x{lanes}", fenced)


def by_lanes(
    name: str,
    lanes: int,
    sums: str,
    step: MultiplyAdd,
    depth: int = 1,
    element: str = "",
    **more: Any,
) -> Arithmetic:
    """Each lane has weights of its own, and the same `depth` activations, of the type `element`."""

    def activation(x: Buffer, at: V.Index) -> Expr:
        if depth == 1:
            return tirx.Broadcast(x[at], lanes) if lanes > 1 else x[at]
        word = tirx.reinterpret(
            f"int{8 * np.dtype(element).itemsize * depth}", V.load(x, at, depth)
        )
        return tirx.reinterpret(f"{element}x{depth * lanes}", tirx.Broadcast(word, lanes))

    def weight(w: Buffer, at: V.Index) -> Expr:
        return V.load(w, at, depth * lanes)

    return Arithmetic(name, lanes, depth, sums, activation, weight, step, **more)
