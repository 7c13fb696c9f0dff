"""The CPU backend, and the table of its algorithms."""

from functools import cache
from typing import Any

import numpy as np
from tvm import tirx
from tvm.target import Target

from bitsweep.compiler.backends import interface
from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.cpu import attention, peaks, recurrence, repack
from bitsweep.compiler.backends.cpu.costs import varied
from bitsweep.compiler.backends.cpu.fixed_point import fixed_parameters
from bitsweep.compiler.backends.cpu.isa.multiply_add import InstructionSet
from bitsweep.compiler.backends.cpu.ops import (
    batched_matmul,
    bit_serial,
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
from bitsweep.compiler.ir.epilogue import Program
from bitsweep.compiler.ir.kernel import Choice, Kernel
from bitsweep.compiler.ir.layout import USUAL_BLOCK, Layout
from bitsweep.compiler.ir.recurrence import Recurrence
from bitsweep.results.decoder import Decoder

ALGORITHMS = {
    "one-row": gemv.ALGORITHM,
    "direct": direct.ALGORITHM,
    "depthwise": depthwise.ALGORITHM,
    "bit-serial": bit_serial.ALGORITHM,
    "winograd": winograd.ALGORITHM,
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

    def attention(self, decoder: Decoder, rows: int | None) -> tuple[tirx.PrimFunc, tirx.PrimFunc]:
        return attention.checked_positions(decoder), attention.cached_attention(decoder, self.block)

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
            ALGORITHMS[choice.algorithm].emit(writer, signature.kernel, choice, isa)
    return builder.get()
