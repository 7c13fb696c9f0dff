"""Functions that only multiply, or only read, as fast as this CPU can."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.cpu.instruction_sets import InstructionSet
from bitsweep.compiler.backends.cpu.microkernels import amx
from bitsweep.compiler.backends.cpu.microkernels.arithmetic import (
    bfloat_dot,
    floats,
    population_counts,
    words,
)
from bitsweep.compiler.backends.cpu.microkernels.interface import Offsets, Run
from bitsweep.compiler.backends.cpu.microkernels.signed_bytes import code_arithmetic
from bitsweep.compiler.backends.cpu.microkernels.table import small_bytes
from bitsweep.compiler.backends.cpu.microkernels.vector import VectorMicrokernel
from bitsweep.compiler.backends.interface import PeakTrial

_STEPS = 128
_REPEATS = 500
_STREAMS = 8
_BYTES_PER_CALL = 2**25
_SLOT = 1024
"""Elements between the threads' results."""


def arithmetic_trials(isa: InstructionSet, threads: int) -> dict[str, PeakTrial]:
    types = {
        "fp32": (floats(isa), "float32", "float32"),
        "int8": (small_bytes(isa), "uint8", "int8"),
    }
    types["int16"] = (words(isa), "int16", "int16") if isa.word_pairs else types["int8"]
    types["bit-serial"] = (population_counts(isa), "int32", "int32")
    if (codes := code_arithmetic(4, isa)).own_peak:
        types[codes.own_peak] = (codes, "int8", "int8")
    if isa.bfloat_dot:
        types["bf16"] = (bfloat_dot(isa), "uint16", "uint16")
    trials = {kind: _multiplying(*operands, isa, threads) for kind, operands in types.items()}
    if isa.has_tiles:
        for unit, w_type in (amx.byte_tiles(isa), "int8"), (amx.bfloat_tiles(isa), "uint16"):
            trials[unit.peak] = _multiplying_tiles(unit, w_type, threads)
    return trials


def _multiplying_tiles(unit: amx.MatrixUnit, w_type: str, threads: int) -> PeakTrial:
    """The largest tile, whose operands stay in the first cache."""
    side, inputs = 2 * amx.ROWS, _STEPS * unit.depth
    arrays = [
        np.ones(side * inputs, unit.element),
        np.ones(side * inputs, w_type),
        np.zeros(threads * side * side, unit.accumulator),
    ]

    def operands(step: V.Index) -> Offsets:
        return [row * inputs + step * unit.depth for row in range(side)], step * side * unit.depth

    def runs() -> Iterator[Run]:
        with T.serial(_REPEATS):
            yield Run(_STEPS, operands)

    with V.prim_func() as builder:
        x, w, out = (V.argument("array", array.size, array.dtype.name) for array in arrays)
        with V.body():
            unit.declare()
            with T.parallel(threads) as thread, unit.configured():
                zeros = [V.splat(0, unit.accumulator, unit.lanes)] * (side // unit.lanes)
                tile = unit.multiply([zeros] * side, x, w, runs())
                for index, sums in enumerate(chain(*tile)):
                    V.store(out, thread * side * side + index * unit.lanes, sums.get())
    return PeakTrial(builder.get(), arrays, 2 * threads * _REPEATS * side * side * inputs)


def _multiplying(
    ukernel: VectorMicrokernel, x_type: str, w_type: str, isa: InstructionSet, threads: int
) -> PeakTrial:
    """A register tile whose operands stay in the first cache."""
    pixels, vectors = (isa.registers - 3 - ukernel.scratch) // 2, 2
    pixels, width = min(pixels, 12), vectors * ukernel.lanes
    lanes = ukernel.lanes * 4 // np.dtype(ukernel.accumulator).itemsize
    arrays = [
        np.ones(pixels * _STEPS * ukernel.depth, x_type),
        np.ones(width * _STEPS * ukernel.depth, w_type),
        np.zeros(threads * _SLOT, ukernel.accumulator),
    ]

    def operands(step: V.Index) -> Offsets:
        rows = [(step * pixels + p) * ukernel.depth for p in range(pixels)]
        return rows, step * width * ukernel.depth

    with V.prim_func() as builder:
        x, w, out = (V.argument("array", array.size, array.dtype.name) for array in arrays)
        # Given as an argument, the count keeps LLVM from unrolling and spilling.
        steps = T.arg("steps", tirx.Var("steps", "int32"))
        with V.body(), T.parallel(threads) as thread, T.serial(_REPEATS):
            ukernel.declare()
            offsets = [
                [thread * _SLOT + (p * vectors + v) * lanes for v in range(vectors)]
                for p in range(pixels)
            ]
            tile = [[V.Register(V.load(out, at, lanes)) for at in row] for row in offsets]
            ukernel.accumulate(tile, x, w, [Run(steps, operands)])
            for row, registers in zip(offsets, tile, strict=True):
                for at, register in zip(row, registers, strict=True):
                    V.store(out, at, register.get())
    depth = 8 * arrays[0].itemsize if ukernel.kind == "bit-serial" else ukernel.depth
    return PeakTrial(
        builder.get(), [*arrays, _STEPS], 2 * threads * _REPEATS * _STEPS * pixels * width * depth
    )


def reading_trial(memory: Any, size: int, lanes: int, threads: int) -> PeakTrial:
    """Each thread sums its own part, over and over."""
    repeats = max(_BYTES_PER_CALL // size, 1)
    steps = max(size // (4 * threads * _STREAMS * lanes), 1)
    with V.prim_func() as builder:
        source = V.argument("source", memory.shape[0], "float32")
        out = V.argument("out", threads * _SLOT, "float32")
        with V.body(), T.parallel(threads) as thread:
            sums = [V.Register(V.splat(0, "float32", lanes)) for _ in range(_STREAMS)]
            with T.serial(repeats), T.serial(steps) as step:
                for index, total in enumerate(sums):
                    at = ((thread * steps + step) * _STREAMS + index) * lanes
                    total.set(total.get() + V.load(source, at, lanes))
            for index, total in enumerate(sums):
                V.store(out, thread * _SLOT + index * lanes, total.get())
    arguments = memory, np.zeros(threads * _SLOT, np.float32)
    return PeakTrial(builder.get(), arguments, 4 * threads * repeats * steps * _STREAMS * lanes)
