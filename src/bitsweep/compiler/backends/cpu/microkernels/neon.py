"""Arm's 8-bit multiply-adds. Most want both operands signed, so activations are lowered by 128."""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.cpu.instruction_sets import InstructionSet
from bitsweep.compiler.backends.cpu.microkernels.interface import Tile
from bitsweep.compiler.backends.cpu.microkernels.vector import VectorMicrokernel, by_lanes

_MIDDLE = 128
_MATRIX_DEPTH = 8
_intrinsic = tirx.call_llvm_pure_intrin


def byte_arithmetic(isa: InstructionSet) -> VectorMicrokernel:
    if isa.byte_matrix:
        return _matrices(isa.byte_matrix)
    ukernel = signed_arithmetic(isa)

    def signed(x: Buffer, at: V.Index) -> Expr:
        return ukernel.activation(x, at) ^ V.splat(-_MIDDLE, "int8", 4 * ukernel.depth)

    return replace(ukernel, activation=signed, lowered_by=_MIDDLE)


def signed_arithmetic(isa: InstructionSet) -> VectorMicrokernel:
    if isa.signed_matrix:
        return _matrices(isa.signed_matrix)

    def multiply_add(acc: Expr, x: Expr, w: Expr) -> Expr:
        if isa.signed_dot or not isa.widening:
            return _intrinsic("int32x4", isa.signed_dot, acc, x, w)
        multiply, add_pairs = isa.widening
        return acc + _intrinsic("int32x4", add_pairs, _intrinsic("int16x8", multiply, x, w))

    name, depth = ("int8 dot product", 4) if isa.signed_dot else ("int8 widening products", 2)
    ukernel = by_lanes(name, 4, "int32", multiply_add, depth, "int8", kind="int8")
    return replace(ukernel, scratch=4 // depth, cost=4 / depth)


def _matrices(instruction: str) -> VectorMicrokernel:
    return _ByteMatrix(
        "int8 matrix product",
        lanes=4,
        depth=_MATRIX_DEPTH,
        accumulator="int32",
        activation=lambda x, at: V.load(x, at, _MATRIX_DEPTH),
        weight=lambda w, at: V.load(w, at, 2 * _MATRIX_DEPTH),
        multiply_add=lambda acc, x, w: _intrinsic("int32x4", instruction, acc, x, w),
        kind="int8",
        together=2,
    )


def _halves(first: Expr, second: Expr, half: int) -> Expr:
    return tirx.Shuffle([first, second], [2 * half + lane for lane in (0, 1, 4, 5)])


class _ByteMatrix(VectorMicrokernel):
    """One instruction gives two outputs of two pixels, so a pair of pixels shares its registers."""

    def step(
        self, tile: Tile, x: Buffer, x_offsets: Sequence[V.Index], w: Buffer, w_offset: V.Index
    ) -> None:
        rows = [V.held(self.activation(x, at)) for at in x_offsets]
        firsts, seconds = rows[::2], [*rows[1::2], rows[-1]]
        pairs = [
            V.held(tirx.Shuffle(list(two), list(range(16))))
            for two in zip(firsts, seconds, strict=False)
        ]
        for vector in range(len(tile[0])):
            at = w_offset + vector * self.lanes * self.depth
            weights = [V.held(self.weight(w, at + half * 2 * self.depth)) for half in (0, 1)]
            for index, pair in enumerate(pairs):
                registers = [row[vector] for row in tile[2 * index : 2 * index + 2]]
                if len(registers) == 2:
                    for register, half in zip(registers, weights, strict=True):
                        self.add_product(register, pair, half)
                else:
                    low, high = (
                        self.multiply_add(V.splat(0, "int32", 4), pair, columns)
                        for columns in weights
                    )
                    registers[0].set(registers[0].get() + _halves(low, high, 0))

    def interleave(self, tile: Tile) -> None:
        for upper, lower in zip(tile[::2], tile[1::2], strict=False):
            for first, second in zip(upper, lower, strict=True):
                values = V.held(first.get()), V.held(second.get())
                first.set(_halves(*values, 0))
                second.set(_halves(*values, 1))
