"""What the passes ask of a kind of hardware: a kernel's choices, its code and its description."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from tvm import tirx

from bitsweep.compiler.kernels.cpu import choices, generate, repack
from bitsweep.compiler.kernels.cpu.frame import Signature
from bitsweep.compiler.kernels.cpu.isa import InstructionSet
from bitsweep.compiler.kernels.cpu.vectors import body, prim_func
from bitsweep.compiler.kernels.cuda import pointwise, tiled
from bitsweep.compiler.kernels.cuda.output import Arguments
from bitsweep.compiler.kernels.epilogue import Step, fold
from bitsweep.compiler.kernels.layout import Layout
from bitsweep.compiler.kernels.spec import Choice, Conv, Kernel
from bitsweep.errors import BitsweepError

Generated = tuple[tirx.PrimFunc, list[np.ndarray]]
"""A function that takes the source, the operands, these constants and the output."""
_Quantization = tuple[float, int] | None


class Numbers(NamedTuple):
    steps: Sequence[Step]
    weights: np.ndarray | None
    scales: np.ndarray | None
    source_zero: int


class Multiplier(NamedTuple):
    """An arithmetic's name, the type that it multiplies, and the measured rate that bounds it."""

    name: str
    kind: str
    peak: str


@dataclass(frozen=True)
class Cpu:
    isa: InstructionSet
    threads: int

    def choices(self, kernel: Kernel, with_winograd: bool) -> tuple[Choice, ...]:
        return choices.ranked_choices(kernel, self.isa, self.threads, with_winograd)

    def generate(self, kernel: Kernel, choice: Choice, numbers: Numbers) -> Generated:
        return generate.generate(kernel, choice, self.isa, *numbers)

    def multiplier(self, kernel: Kernel, choice: Choice) -> Multiplier | None:
        math = generate.arithmetic_of(kernel, choice, self.isa)
        return Multiplier(math.name, math.kind, math.peak) if math else None

    def pack(
        self, shape: tuple[int, ...], dtype: str, layout: Layout, quantization: _Quantization
    ) -> tirx.PrimFunc:
        return repack.pack(shape, dtype, layout, quantization, self.isa.rounds)

    def unpack(self, shape: tuple[int, ...], dtype: str, layout: Layout) -> tirx.PrimFunc:
        return repack.unpack(shape, dtype, layout)


@dataclass(frozen=True)
class Cuda:
    """Unless `on_gpu`, the same loop nests are written for a CPU, to test them."""

    on_gpu: bool = True

    def choices(self, kernel: Kernel, with_winograd: bool) -> tuple[Choice, ...]:
        return tiled.ranked_choices(kernel) if isinstance(kernel.op, Conv) else (Choice("window"),)

    def generate(self, kernel: Kernel, choice: Choice, numbers: Numbers) -> Generated:
        program, parameters = fold(numbers.steps, kernel.dst.channels)
        constants = {"parameters": parameters}
        if numbers.weights is not None:
            _require_cuda_numbers(kernel)
            constants |= tiled.constants(kernel, choice, numbers.weights, numbers.scales)
            if kernel.is_integer:
                zero = numbers.source_zero - tiled.LOWERED_BY
                constants["starts"] = generate.starting_sums(kernel, numbers.weights, zero)
        function = _cuda_function(Signature.of(kernel, program, constants), choice, self.on_gpu)
        return function, list(constants.values())

    def multiplier(self, kernel: Kernel, choice: Choice) -> Multiplier | None:
        if not isinstance(kernel.op, Conv):
            return None
        if kernel.is_integer:
            return Multiplier("int8 dot product (dp4a)", "int8", "int8")
        return Multiplier("float32 multiply-add", "fp32", "fp32")

    def pack(
        self, shape: tuple[int, ...], dtype: str, layout: Layout, quantization: _Quantization
    ) -> tirx.PrimFunc:
        return pointwise.pack(shape, dtype, layout, quantization, self.on_gpu)

    def unpack(self, shape: tuple[int, ...], dtype: str, layout: Layout) -> tirx.PrimFunc:
        return pointwise.unpack(shape, dtype, layout, self.on_gpu)


def _require_cuda_numbers(kernel: Kernel) -> None:
    conv = kernel.conv
    formats = {conv.weights, conv.rounding, conv.storage and conv.storage.format}
    if unknown := formats & {"int16", "bfloat16", "float8"}:
        raise BitsweepError(
            f"There is no CUDA kernel for {unknown.pop()}. Use fp32, fp16, int8 or w4g32."
        )


@cache
def _cuda_function(signature: Signature, choice: Choice, on_gpu: bool) -> tirx.PrimFunc:
    with prim_func() as builder:
        arguments = Arguments(signature)
        with body():
            if choice.algorithm == "tiled":
                tiled.emit(arguments, choice, on_gpu)
            else:
                pointwise.emit_window(arguments, on_gpu)
    return builder.get()
