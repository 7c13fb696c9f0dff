"""The multiply-accumulate of each number format on each instruction set."""

from dataclasses import replace
from functools import partial

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.cpu.instruction_sets import InstructionSet
from bitsweep.compiler.backends.cpu.microkernels import bfloat
from bitsweep.compiler.backends.cpu.microkernels.vector import (
    MultiplyAdd,
    VectorMicrokernel,
    by_lanes,
)
from bitsweep.compiler.ir.kernel import Conv
from bitsweep.compiler.ir.operands import WORD_MIDDLE

_intrinsic = tirx.call_llvm_pure_intrin


def floats(isa: InstructionSet) -> VectorMicrokernel:
    step = _adding(f"float32x{isa.lanes}", "llvm.fmuladd", sum_first=False)
    return by_lanes("float32 multiply-add", isa.lanes, "float32", step, kind="fp32")


def words(isa: InstructionSet) -> VectorMicrokernel:
    """int16 by int16, modulo 2**32. Unsigned, because LLVM assumes that signed sums never wrap."""
    sums, made = f"uint32x{isa.lanes}", partial(by_lanes, depth=2, element="int16")
    if isa.word_dot:
        return made("int16 dot product", isa.lanes, "uint32", _adding(sums, isa.word_dot), cost=1.2)
    pairs = made("int16 pair products", isa.lanes, "uint32", _plus(sums, isa.word_pairs))
    return replace(pairs, scratch=1, cost=1.7, pipeline=4)


def _adding(result: str, name: str | None, sum_first: bool = True) -> MultiplyAdd:
    """For an instruction that takes the sum."""
    return lambda acc, x, w: _intrinsic(result, name, *((acc, x, w) if sum_first else (x, w, acc)))


def _plus(result: str, name: str | None) -> MultiplyAdd:
    """For one that only multiplies."""
    return lambda acc, x, w: acc + _intrinsic(result, name, x, w)


def byte_dot(isa: InstructionSet) -> VectorMicrokernel:
    step = _adding(f"int32x{isa.lanes}", isa.byte_dot)
    return by_lanes("int8 dot product", isa.lanes, "int32", step, 4, "uint8", kind="int8")


def byte_pairs(isa: InstructionSet) -> VectorMicrokernel:
    """Exact only where `SumFormat.pairs_fit`: the first instruction saturates."""

    def step(acc: Expr, x: Expr, w: Expr) -> Expr:
        pairs = _intrinsic(f"int16x{2 * isa.lanes}", isa.byte_pairs, x, w)
        return _plus(f"int32x{isa.lanes}", isa.word_pairs)(acc, pairs, V.like(pairs, 1))

    ukernel = by_lanes("int8 pair products", isa.lanes, "int32", step, 4, "uint8", kind="int8")
    return replace(ukernel, scratch=2, cost=3.0, pipeline=4)


def widened_bytes(isa: InstructionSet) -> VectorMicrokernel:
    step = _plus(f"int32x{isa.lanes}", isa.word_pairs)
    ukernel = by_lanes("int8 widened to int16 pair products", isa.lanes, "int32", step, 2, "uint8")
    return replace(_widening(ukernel, "int16"), scratch=1, cost=2.2, pipeline=4)


def _widening(ukernel: VectorMicrokernel, dtype: str) -> VectorMicrokernel:
    """Both operands are widened as they are loaded."""
    x, w = ukernel.activation, ukernel.weight
    return replace(
        ukernel,
        activation=lambda *at: V.cast(dtype, x(*at)),
        weight=lambda *at: V.cast(dtype, w(*at)),
    )


def portable_integers(isa: InstructionSet) -> VectorMicrokernel:
    ukernel = by_lanes("int32 multiply-add", isa.lanes, "int32", lambda acc, x, w: acc + x * w)
    return replace(_widening(ukernel, "int32"), scratch=1, cost=2.0, pipeline=4, kind="int32")


def long_integers(isa: InstructionSet, each_lane: bool = False) -> VectorMicrokernel:
    lanes = isa.lanes

    def activation(x: Buffer, at: V.Index) -> Expr:
        values = V.load(x, at, lanes) if each_lane else tirx.Broadcast(x[at], lanes)
        return V.cast("int32", values) - V.splat(WORD_MIDDLE, "int32", lanes)

    ukernel = replace(
        portable_integers(isa), name="int32 products in int64 sums", scratch=2, spread=2
    )
    ukernel = replace(ukernel, multiply_add=lambda acc, x, w: acc + V.cast("int64", x * w))
    return replace(ukernel, accumulator="int64", activation=activation)


def long_words(isa: InstructionSet) -> VectorMicrokernel:
    """Keeps the sum of the products modulo 2**32, and that of their upper halves.

    The two give the exact sum while it has at most `MOST_WORD_PRODUCTS` terms.
    """
    lanes, pairs = isa.lanes, words(isa)

    def halves(acc: Expr) -> tuple[Expr, Expr]:
        low, high = (tirx.Shuffle([acc], list(range(i, i + lanes))) for i in (0, lanes))
        return low, high

    def multiply_add(acc: Expr, x: Expr, w: Expr) -> Expr:
        (low, high), sums = halves(acc), V.held(_intrinsic(f"int32x{lanes}", isa.word_pairs, x, w))
        both = sums, sums >> V.splat(16, "int32", lanes)
        parts = (tirx.reinterpret(f"uint32x{lanes}", half) for half in both)
        return tirx.Shuffle([low + next(parts), high + next(parts)], list(range(2 * lanes)))

    def total(acc: Expr) -> Expr:
        low, high = halves(acc)
        rest = V.cast("int64", low - (high << V.splat(16, "uint32", lanes)))
        upper = V.cast("int64", tirx.reinterpret(f"int32x{lanes}", high))
        return upper * V.splat(2**16, "int64", lanes) + rest

    def activation(x: Buffer, at: V.Index) -> Expr:
        return pairs.activation(x, at) ^ V.splat(-WORD_MIDDLE, "int16", 2 * lanes)

    ukernel = replace(
        pairs, activation=activation, multiply_add=multiply_add, total=total, spread=2
    )
    return replace(
        ukernel, name="int16 pair products in 48-bit sums", scratch=2, cost=3.0, pipeline=3
    )


def bfloat_dot(isa: InstructionSet) -> VectorMicrokernel:
    step = partial(bfloat.dot, lanes=isa.lanes)
    ukernel = by_lanes("bfloat16 dot product", isa.lanes, "float32", step, 2, "uint16")
    declare = partial(bfloat.define_dot, str(isa.bfloat_dot), isa.lanes)
    return replace(ukernel, pipeline=12, kind="bf16", declare=declare)


def population_counts(isa: InstructionSet) -> VectorMicrokernel:
    """One step multiplies a word of 32 bits. Without the instruction, LLVM counts by table."""
    lanes = isa.lanes

    def multiply_add(acc: Expr, x: Expr, w: Expr) -> Expr:
        if isa.count_pairs:
            by_byte = _intrinsic("uint8x16", "llvm.ctpop", tirx.reinterpret("uint8x16", x & w))
            halves = _intrinsic("uint16x8", isa.count_pairs[0], by_byte)
            return _intrinsic("int32x4", isa.count_pairs[1], acc, halves)
        ones = tirx.popcount(tirx.reinterpret(f"uint32x{lanes}", x & w))
        return acc + tirx.reinterpret(f"int32x{lanes}", ones)

    ukernel = by_lanes("population count", lanes, "int32", multiply_add, kind="bit-serial")
    cost = 1.7 if isa.counts_bits else 4.0 if isa.widening else 9.0
    return replace(ukernel, scratch=3, cost=cost, pipeline=4)


def lane_arithmetic(conv: Conv, isa: InstructionSet) -> VectorMicrokernel:
    """For depthwise convolution, where each lane has an activation of its own."""
    lanes = isa.lanes
    if conv.weights.dtype == "float32":
        return replace(floats(isa), activation=lambda x, at: V.load(x, at, lanes))
    if conv.sums.bits > 32:
        return long_integers(isa, each_lane=True)

    def widened(buffer: Buffer, at: V.Index) -> Expr:
        return V.cast("int32", V.load(buffer, at, lanes))

    # The upper bytes of a widened activation are zero, so a dot product is a plain one.
    def by_bytes(acc: Expr, x: Expr, w: Expr) -> Expr:
        x, w = tirx.reinterpret(f"uint8x{4 * lanes}", x), tirx.reinterpret(f"int8x{4 * lanes}", w)
        return _intrinsic(f"int32x{lanes}", isa.byte_dot, acc, x, w)

    def by_words(acc: Expr, x: Expr, w: Expr) -> Expr:
        x, w = (tirx.reinterpret(f"int16x{2 * lanes}", value) for value in (x, w))
        return acc + _intrinsic(f"int32x{lanes}", isa.word_pairs, x, w)

    ukernel = replace(portable_integers(isa), activation=widened)
    if conv.weights.dtype == "int8" and isa.byte_dot:
        return replace(ukernel, name="int8 products", multiply_add=by_bytes, scratch=0, kind="int8")
    if isa.word_pairs:
        return replace(ukernel, name="int16 products", multiply_add=by_words, kind="int16")
    return ukernel
