"""The CPU backend, and the table of its algorithms."""

from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np
from tvm import tirx
from tvm.target import Target
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import interface
from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.cpu import attention, peaks, recurrence, repack
from bitsweep.compiler.backends.cpu.costs import varied
from bitsweep.compiler.backends.cpu.fixed_point import fixed_parameters
from bitsweep.compiler.backends.cpu.isa.multiply_add import InstructionSet
from bitsweep.compiler.backends.cpu.ops import (
    batched_matmul,
    bit_serial,
    blockwise,
    concat,
    depthwise,
    direct,
    gemv,
    group_norm,
    normalize,
    pick,
    pooling,
    resample,
    winograd,
)
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.ir.attention import Attention
from bitsweep.compiler.ir.epilogue import Program
from bitsweep.compiler.ir.kernel import Choice, Kernel
from bitsweep.compiler.ir.layout import USUAL_BLOCK, Layout
from bitsweep.compiler.ir.recurrence import Recurrence
from bitsweep.results.decoder import Decoder

_FEWEST_OPEN_ROWS = 48
"""Tiles are chosen for at least so many, however few the usual size has."""
ALGORITHMS = {
    "one-row": gemv.ALGORITHM,
    "blockwise": blockwise.ALGORITHM,
    "direct": direct.ALGORITHM,
    "depthwise": depthwise.ALGORITHM,
    "bit-serial": bit_serial.ALGORITHM,
    "winograd": winograd.ALGORITHM,
    winograd.IN_BYTES: winograd.BYTE_ALGORITHM,
    "product": batched_matmul.ALGORITHM,
    "window": pooling.ALGORITHM,
    "concat": concat.ALGORITHM,
    "normalize": normalize.ALGORITHM,
    "group-norm": group_norm.ALGORITHM,
    "resample": resample.ALGORITHM,
    "pick": pick.ALGORITHM,
}
"""By the names that tuning records keep. Of two patterns that fit a call, the first takes it."""


class Cpu(interface.Backend):
    machine: InstructionSet
    algorithms = ALGORITHMS

    def function(self, signature: interface.Signature, choice: Choice) -> tirx.PrimFunc:
        return _function(signature, choice, self.machine)

    def pack(
        self, shape: tuple[int, ...], dtype: str, layout: Layout, how: interface.Quantizing
    ) -> tirx.PrimFunc:
        return repack.pack(shape, dtype, layout, how, self.machine.rounds, self.block)

    def unpack(self, shape: tuple[int, ...], dtype: str, layout: Layout) -> tirx.PrimFunc:
        return repack.unpack(shape, dtype, layout)

    def source(self, function: tirx.PrimFunc, target: Target) -> tuple[str, str]:
        return ".s", tirx.build(function, target).inspect_source("s")

    def attention(
        self, op: Attention, forms: interface.Forms, decoder: Decoder | None
    ) -> tirx.PrimFunc:
        return attention.function(op, forms, decoder, self.machine)

    def checked_positions(self, decoder: Decoder, rows: Any) -> tirx.PrimFunc:
        return attention.checked_positions(decoder)

    def choices(self, kernel: Kernel, passes: Collection[str]) -> tuple[Choice, ...]:
        return super().choices(_as_tiled(kernel), passes)

    def recurrence(self, loop: Recurrence, weights: np.ndarray) -> tuple[tirx.PrimFunc, np.ndarray]:
        lanes = min(self.machine.lanes, USUAL_BLOCK)
        return recurrence.function(loop, lanes, self.threads), recurrence.arranged(weights, lanes)

    def arithmetic_trials(self) -> dict[str, interface.PeakTrial]:
        return peaks.arithmetic_trials(self.machine, self.threads)

    def reading_trial(self, memory: Any, size: int) -> interface.PeakTrial:
        return peaks.reading_trial(memory, size, self.machine.lanes, self.threads)

    def trial_order(self, options: list[interface.Ranked]) -> tuple[Choice, ...]:
        return varied(options)

    def epilogue_constants(
        self, kernel: Kernel, program: Program, parameters: np.ndarray
    ) -> interface.Constants:
        fixed = fixed_parameters(kernel, program, parameters)
        return {"parameters": parameters} | ({} if fixed is None else {"fixed": fixed})


@cache
def _function(signature: interface.Signature, choice: Choice, isa: InstructionSet) -> tirx.PrimFunc:
    with V.prim_func() as builder:
        writer = Writer(signature, isa.rounds)
        with writer.body():
            _emit(writer, signature.kernel, choice, isa)
    return builder.get()


def _as_tiled(kernel: Kernel) -> Kernel:
    """What its code is written for."""
    if kernel.has_open_rows:
        return kernel.with_batch(max(kernel.dst.batch, _FEWEST_OPEN_ROWS), is_open=True)
    return kernel.with_batch(1) if kernel.is_open else kernel


def _emit(writer: Writer, kernel: Kernel, choice: Choice, isa: InstructionSet) -> None:
    emit = ALGORITHMS[choice.algorithm].emit
    if kernel.is_open and not kernel.has_open_rows:
        with writer.each_image() as one:
            emit(writer, one, choice, isa)
    elif kernel.is_open and kernel.weight_count:
        # A single row has code of its own, on the same weights.
        with T.If(writer.rows == 1):
            with T.Then(), writer.each_image() as one:
                name = "one-row" if any(gemv.ALGORITHM.choices(one, isa, 1)) else choice.algorithm
                ALGORITHMS[name].emit(writer, one, Choice(name, 1, choice.blocks), isa)
            with T.Else():
                emit(writer, _as_tiled(kernel), choice, isa)
    else:
        emit(writer, _as_tiled(kernel), choice, isa)
