"""What a kernel needs to know about a multiply-accumulate, whichever instruction does it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer

from bitsweep.compiler.kernels.cpu.vectors import Index, Register, element_and_lanes, held, load

Tile = list[list[Register]]
"""Accumulators, by pixel and then by vector of output channels."""

Kind = Literal["fp32", "bf16", "int32", "int16", "int8", "bit-serial"]
"""The type of the operands that are multiplied."""


@dataclass(frozen=True)
class Arithmetic:
    """One step multiplies `depth` neighbouring activations into each lane of an accumulator.

    It needs `scratch` registers beside its operands, takes `cost` times as long as a fused
    multiply-add, and hides its latency with `pipeline` independent accumulators. Each of those
    takes `spread` registers, which `total` then joins. It takes `lowered_by` from every
    activation, and works on `together` pixels at once.
    """

    name: str
    lanes: int
    depth: int
    accumulator: str
    activation: Callable[[Buffer, Index], Expr]
    weight: Callable[[Buffer, Index], Expr]
    multiply_add: Callable[[Expr, Expr, Expr], Expr]
    scratch: int = 0
    cost: float = 1.0
    pipeline: int = 10
    kind: Kind = "int16"
    spread: int = 1
    total: Callable[[Expr], Expr] | None = None
    lowered_by: int = 0
    together: int = 1

    @property
    def peak(self) -> Kind:
        """The measured rate that bounds it."""
        return "int16" if self.kind == "int32" else self.kind

    def add_product(self, register: Register, x: Expr, w: Expr) -> None:
        total = self.multiply_add(register.get(), x, w)
        register.set(_fenced(total) if self.scratch and self.accumulator != "int64" else total)

    def step(
        self, tile: Tile, x: Buffer, x_offsets: Sequence[Index], w: Buffer, w_offset: Index
    ) -> None:
        """tile[pixel][vector] += x[pixel] * w[vector], holding the shorter side in registers."""
        pixels, vectors = range(len(tile)), range(len(tile[0]))

        def activation(pixel: int) -> Expr:
            return held(self.activation(x, x_offsets[pixel]))

        def weight(vector: int) -> Expr:
            return held(self.weight(w, w_offset + vector * self.lanes * self.depth))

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
    element, lanes = element_and_lanes(total)
    as_floats = tirx.reinterpret(f"float32x{lanes}", total)
    fenced = tirx.call_llvm_pure_intrin(f"float32x{lanes}", "llvm.arithmetic.fence", as_floats)
    return tirx.reinterpret(f"{element}x{lanes}", fenced)


def repeated(buffer: Buffer, offset: Index, count: int, word: str, lanes: int, result: str) -> Expr:
    """Copy `count` neighbouring elements, which make up one `word`, into every lane."""
    packed = tirx.reinterpret(word, load(buffer, offset, count))
    return tirx.reinterpret(f"{result}x{count * lanes}", tirx.Broadcast(packed, lanes))
