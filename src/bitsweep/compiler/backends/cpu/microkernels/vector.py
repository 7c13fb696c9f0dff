"""Microkernels whose tile is vector registers, each of which takes one multiply-add a step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.cpu import costs
from bitsweep.compiler.backends.cpu.microkernels.interface import Microkernel, Run, Tile

MultiplyAdd = Callable[[Expr, Expr, Expr], Expr]
"""From the sum so far, the activations and the weights, to the new sum."""


@dataclass(frozen=True)
class VectorMicrokernel(Microkernel):
    """One step multiplies `depth` neighbouring activations into each lane of an accumulator.

    It needs `scratch` registers beside its operands, takes `cost` times as long as a fused
    multiply-add, and hides its latency with `pipeline` independent accumulators. Each of those
    takes `spread` registers, which `total` then joins. It works on `together` pixels at once.
    """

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

    def tile_rows(self, vectors: int, registers: int) -> Iterator[int]:
        for rows in range(1, costs.MOST_PIXELS + 1):
            if self.spread * rows * vectors + min(rows, vectors) + 1 + self.scratch <= registers:
                yield rows

    def step_time(self, rows: int, vectors: int) -> float:
        rows = costs.round_up(rows, self.together)
        multiplying = max(rows * vectors, self.pipeline) * self.cost
        busy = max(multiplying, costs.LOAD * (rows + vectors))
        weights = costs.WEIGHT_LANE * self.lanes * vectors
        return busy + weights + costs.PIXEL_ADDRESS * rows + costs.LOOP_STEP

    def spills_unrolled(self, has_scattered_rows: bool) -> bool:
        """Unrolled, the steps' loads are all moved to the front."""
        return (has_scattered_rows and self.depth > 1) or self.spread > 1

    def multiply(
        self, starts: Sequence[Sequence[Expr]], x: Buffer, w: Buffer, runs: Iterable[Run]
    ) -> Tile:
        split_zero = V.splat(0, self.accumulator, self.spread * self.lanes)
        tile = [
            [V.Register(split_zero if self.total else start) for start in row] for row in starts
        ]
        self.interleave(tile)
        self.accumulate(tile, x, w, runs)
        self.interleave(tile)
        if not self.total:
            return tile
        return [
            [V.Register(self.total(sums.get()) + start) for sums, start in zip(*rows, strict=True)]
            for rows in zip(tile, starts, strict=True)
        ]

    def accumulate(self, tile: Tile, x: Buffer, w: Buffer, runs: Iterable[Run]) -> None:
        """Adds to sums that are in this microkernel's order and form."""
        for run in runs:
            with T.serial(run.steps) as step:
                x_offsets, w_offset = run.offsets(step)
                self.step(tile, x, x_offsets, w, w_offset)

    def zeros(self, rows: int, vectors: int) -> list[list[Expr]]:
        return [[V.splat(0, self.accumulator, self.lanes)] * vectors] * rows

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
) -> VectorMicrokernel:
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

    return VectorMicrokernel(name, lanes, depth, sums, activation, weight, step, **more)
