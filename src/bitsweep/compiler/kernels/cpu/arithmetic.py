"""The multiply-accumulate of each number format on each instruction set."""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer

from bitsweep.compiler.kernels.cpu import bfloat, neon
from bitsweep.compiler.kernels.cpu.isa import InstructionSet
from bitsweep.compiler.kernels.cpu.multiply_add import Arithmetic, repeated
from bitsweep.compiler.kernels.cpu.vectors import (
    Index,
    cast,
    held,
    load,
    splat,
)
from bitsweep.compiler.kernels.spec import Conv

WORD_MIDDLE = 2**15
"""Is taken from 16-bit activations before they are multiplied, which makes them signed."""
MOST_WORD_PRODUCTS = 2**16

_intrinsic = tirx.call_llvm_pure_intrin


def floats(isa: InstructionSet) -> Arithmetic:
    lanes = isa.lanes
    return Arithmetic(
        "float32 multiply-add",
        lanes,
        1,
        "float32",
        lambda x, at: tirx.Broadcast(x[at], lanes),
        lambda w, at: load(w, at, lanes),
        lambda acc, x, w: _intrinsic(f"float32x{lanes}", "llvm.fmuladd", x, w, acc),
        kind="fp32",
    )


def words(isa: InstructionSet) -> Arithmetic:
    """int16 by int16, modulo 2**32. Unsigned, because LLVM assumes that signed sums never wrap."""
    lanes = isa.lanes
    pairs = Arithmetic(
        "int16 pair products",
        lanes,
        2,
        "uint32",
        lambda x, at: repeated(x, at, 2, "int32", lanes, "int16"),
        lambda w, at: load(w, at, 2 * lanes),
        lambda acc, x, w: acc + _intrinsic(f"uint32x{lanes}", isa.word_pairs, x, w),
        scratch=1,
        cost=1.7,
        pipeline=4,
    )
    if not isa.word_dot:
        return pairs

    def dot(acc: Expr, x: Expr, w: Expr) -> Expr:
        return _intrinsic(f"uint32x{lanes}", isa.word_dot, acc, x, w)

    return replace(
        pairs, name="int16 dot product", multiply_add=dot, scratch=0, cost=1.2, pipeline=10
    )


def _byte_dot(isa: InstructionSet) -> Arithmetic:
    lanes = isa.lanes
    return Arithmetic(
        "int8 dot product",
        lanes,
        4,
        "int32",
        lambda x, at: repeated(x, at, 4, "int32", lanes, "uint8"),
        lambda w, at: load(w, at, 4 * lanes),
        lambda acc, x, w: _intrinsic(f"int32x{lanes}", isa.byte_dot, acc, x, w),
        kind="int8",
    )


def _byte_pairs(isa: InstructionSet) -> Arithmetic:
    """Exact only where `Conv.pairs_fit`: the first instruction saturates."""
    lanes = isa.lanes

    def multiply_add(acc: Expr, x: Expr, w: Expr) -> Expr:
        pairs = _intrinsic(f"int16x{2 * lanes}", isa.byte_pairs, x, w)
        ones = splat(1, "int16", 2 * lanes)
        return acc + _intrinsic(f"int32x{lanes}", isa.word_pairs, pairs, ones)

    return Arithmetic(
        "int8 pair products",
        lanes,
        4,
        "int32",
        lambda x, at: repeated(x, at, 4, "int32", lanes, "uint8"),
        lambda w, at: load(w, at, 4 * lanes),
        multiply_add,
        scratch=2,
        cost=3.0,
        pipeline=4,
        kind="int8",
    )


def _widened(isa: InstructionSet) -> Arithmetic:
    lanes = isa.lanes
    return Arithmetic(
        "int8 widened to int16 pair products",
        lanes,
        2,
        "int32",
        lambda x, at: cast("int16", repeated(x, at, 2, "int16", lanes, "uint8"), 2 * lanes),
        lambda w, at: cast("int16", load(w, at, 2 * lanes), 2 * lanes),
        lambda acc, x, w: acc + _intrinsic(f"int32x{lanes}", isa.word_pairs, x, w),
        scratch=1,
        cost=2.2,
        pipeline=4,
    )


def _portable_integers(isa: InstructionSet) -> Arithmetic:
    lanes = isa.lanes
    return Arithmetic(
        "int32 multiply-add",
        lanes,
        1,
        "int32",
        lambda x, at: tirx.Broadcast(tirx.Cast("int32", x[at]), lanes),
        lambda w, at: cast("int32", load(w, at, lanes), lanes),
        lambda acc, x, w: acc + x * w,
        scratch=1,
        cost=2.0,
        pipeline=4,
        kind="int32",
    )


def _long_integers(isa: InstructionSet, each_lane: bool) -> Arithmetic:
    lanes = isa.lanes

    def activation(x: Buffer, at: Index) -> Expr:
        values = load(x, at, lanes) if each_lane else tirx.Broadcast(x[at], lanes)
        return cast("int32", values, lanes) - splat(WORD_MIDDLE, "int32", lanes)

    return replace(
        _portable_integers(isa),
        name="int32 products in int64 sums",
        accumulator="int64",
        activation=activation,
        multiply_add=lambda acc, x, w: acc + cast("int64", x * w, lanes),
        scratch=2,
        kind="int32",
        spread=2,
    )


def _long_words(isa: InstructionSet) -> Arithmetic:
    """Keeps the sum of the products modulo 2**32, and that of their upper halves.

    The two give the exact sum while it has at most `MOST_WORD_PRODUCTS` terms.
    """
    lanes, pairs = isa.lanes, words(isa)

    def halves(acc: Expr) -> tuple[Expr, Expr]:
        low, high = (tirx.Shuffle([acc], list(range(i, i + lanes))) for i in (0, lanes))
        return low, high

    def multiply_add(acc: Expr, x: Expr, w: Expr) -> Expr:
        (low, high), sums = halves(acc), held(_intrinsic(f"int32x{lanes}", isa.word_pairs, x, w))
        parts = (
            tirx.reinterpret(f"uint32x{lanes}", p)
            for p in (sums, sums >> splat(16, "int32", lanes))
        )
        return tirx.Shuffle([low + next(parts), high + next(parts)], list(range(2 * lanes)))

    def total(acc: Expr) -> Expr:
        low, high = halves(acc)
        rest = cast("int64", low - (high << splat(16, "uint32", lanes)), lanes)
        upper = cast("int64", tirx.reinterpret(f"int32x{lanes}", high), lanes)
        return upper * splat(2**16, "int64", lanes) + rest

    def activation(x: Buffer, at: Index) -> Expr:
        return pairs.activation(x, at) ^ splat(-WORD_MIDDLE, "int16", 2 * lanes)

    return replace(
        pairs,
        name="int16 pair products in 48-bit sums",
        activation=activation,
        multiply_add=multiply_add,
        scratch=2,
        cost=3.0,
        pipeline=3,
        spread=2,
        total=total,
    )


def _bfloat_dot(isa: InstructionSet) -> Arithmetic:
    lanes = isa.lanes
    return Arithmetic(
        "bfloat16 dot product",
        lanes,
        2,
        "float32",
        lambda x, at: repeated(x, at, 2, "int32", lanes, "uint16"),
        lambda w, at: load(w, at, 2 * lanes),
        lambda acc, x, w: bfloat.dot(acc, x, w, lanes),
        pipeline=12,
        kind="bf16",
    )


def population_counts(isa: InstructionSet) -> Arithmetic:
    """One step multiplies a word of 32 bits. Without the instruction, LLVM counts by table."""
    lanes = isa.lanes

    def multiply_add(acc: Expr, x: Expr, w: Expr) -> Expr:
        if isa.count_pairs:
            by_byte = _intrinsic("uint8x16", "llvm.ctpop", tirx.reinterpret("uint8x16", x & w))
            halves = _intrinsic("uint16x8", isa.count_pairs[0], by_byte)
            return _intrinsic("int32x4", isa.count_pairs[1], acc, halves)
        ones = tirx.popcount(tirx.reinterpret(f"uint32x{lanes}", x & w))
        return acc + tirx.reinterpret(f"int32x{lanes}", ones)

    return Arithmetic(
        "population count",
        lanes,
        1,
        "int32",
        lambda x, at: tirx.Broadcast(x[at], lanes),
        lambda w, at: load(w, at, lanes),
        multiply_add,
        scratch=3,
        cost=3.0,
        pipeline=4,
        kind="bit-serial",
    )


def direct_arithmetic(conv: Conv, isa: InstructionSet) -> Arithmetic:
    """The fastest arithmetic that is exact for these weights."""
    if conv.weights == "float32":
        is_bfloat = conv.storage and conv.rounding == conv.storage.format == "bfloat16"
        return _bfloat_dot(isa) if is_bfloat and isa.bfloat_dot else floats(isa)
    if conv.sum_bits > 32:
        return _long_words(isa) if isa.word_pairs else _long_integers(isa, each_lane=False)
    if conv.weights == "int8" and isa.byte_dot:
        return _byte_dot(isa)
    if conv.weights == "int8" and isa.widening:
        return neon.byte_arithmetic(isa)
    if conv.pairs_fit and isa.byte_pairs:
        return _byte_pairs(isa)
    return _widened(isa) if isa.word_pairs else _portable_integers(isa)


def lane_arithmetic(conv: Conv, isa: InstructionSet) -> Arithmetic:
    """For depthwise convolution, where each lane has an activation of its own."""
    lanes = isa.lanes
    if conv.weights == "float32":
        return replace(floats(isa), activation=lambda x, at: load(x, at, lanes))
    if conv.sum_bits > 32:
        return _long_integers(isa, each_lane=True)

    def widened(buffer: Buffer, at: Index) -> Expr:
        return cast("int32", load(buffer, at, lanes), lanes)

    # The upper bytes of a widened activation are zero, so a dot product is a plain one.
    def by_bytes(acc: Expr, x: Expr, w: Expr) -> Expr:
        x, w = tirx.reinterpret(f"uint8x{4 * lanes}", x), tirx.reinterpret(f"int8x{4 * lanes}", w)
        return _intrinsic(f"int32x{lanes}", isa.byte_dot, acc, x, w)

    def by_words(acc: Expr, x: Expr, w: Expr) -> Expr:
        x, w = (tirx.reinterpret(f"int16x{2 * lanes}", value) for value in (x, w))
        return acc + _intrinsic(f"int32x{lanes}", isa.word_pairs, x, w)

    math = replace(_portable_integers(isa), activation=widened)
    if conv.weights == "int8" and isa.byte_dot:
        return replace(math, name="int8 products", multiply_add=by_bytes, scratch=0, kind="int8")
    if isa.word_pairs:
        return replace(math, name="int16 products", multiply_add=by_words, kind="int16")
    return math
