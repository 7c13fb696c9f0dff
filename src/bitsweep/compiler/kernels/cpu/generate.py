"""From a kernel, its numbers and a choice to TIR and the constants that it takes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np
from tvm import tirx

from bitsweep.compiler.kernels.cpu import (
    bit_serial,
    concat,
    depthwise,
    direct,
    normalize,
    one_row,
    product,
    window,
    winograd,
)
from bitsweep.compiler.kernels.cpu.arithmetic import (
    direct_arithmetic,
    floats,
    lane_arithmetic,
    population_counts,
)
from bitsweep.compiler.kernels.cpu.fixed_point import fixed_parameters
from bitsweep.compiler.kernels.cpu.frame import Frame, Signature
from bitsweep.compiler.kernels.cpu.isa import InstructionSet
from bitsweep.compiler.kernels.cpu.multiply_add import Arithmetic
from bitsweep.compiler.kernels.cpu.vectors import prim_func
from bitsweep.compiler.kernels.epilogue import Program, Step, fold
from bitsweep.compiler.kernels.layout import block_size
from bitsweep.compiler.kernels.spec import Choice, Kernel

_GENERATORS = {
    "direct": direct,
    "winograd": winograd,
    "depthwise": depthwise,
    "bit-serial": bit_serial,
    "window": window,
    "concat": concat,
    "normalize": normalize,
    "product": product,
    "one-row": one_row,
}


def generate(
    kernel: Kernel,
    choice: Choice,
    isa: InstructionSet,
    steps: Sequence[Step],
    weights: np.ndarray | None,
    scales: np.ndarray | None,
    source_zero: int,
) -> tuple[tirx.PrimFunc, list[np.ndarray]]:
    """The function takes the source, the operands, the returned constants and the output."""
    program, constants = prepare(kernel, choice, isa, steps, weights, scales, source_zero)
    return function(Signature.of(kernel, program, constants), choice, isa), list(constants.values())


def prepare(
    kernel: Kernel,
    choice: Choice,
    isa: InstructionSet,
    steps: Sequence[Step],
    weights: np.ndarray | None,
    scales: np.ndarray | None,
    source_zero: int,
) -> tuple[Program, dict[str, np.ndarray]]:
    program, parameters = fold(steps, kernel.dst.channels)
    constants = {"parameters": parameters}
    if (fixed := fixed_parameters(kernel, program, parameters)) is not None:
        constants["fixed"] = fixed
    if weights is not None:
        constants |= _GENERATORS[choice.algorithm].constants(kernel, choice, isa, weights, scales)
        if kernel.is_integer and (math := arithmetic_of(kernel, choice, isa)):
            constants["starts"] = starting_sums(kernel, weights, source_zero - math.lowered_by)
    return program, constants


def starting_sums(kernel: Kernel, weights: np.ndarray, source_zero: int) -> np.ndarray:
    """Sums start from here, which takes the source's zero point out of every product."""
    starts = -source_zero * weights.reshape(len(weights), -1).sum(axis=1, dtype=np.int64)
    dtype = np.int32 if kernel.conv.sum_bits <= 32 else np.int64
    return np.pad(starts, (0, -len(starts) % block_size())).astype(dtype)


@cache
def function(signature: Signature, choice: Choice, isa: InstructionSet) -> tirx.PrimFunc:
    with prim_func() as builder:
        frame = Frame(signature, isa.rounds)
        with frame.body():
            _GENERATORS[choice.algorithm].emit(frame, signature.kernel, choice, isa)
    return builder.get()


def arithmetic_of(kernel: Kernel, choice: Choice, isa: InstructionSet) -> Arithmetic | None:
    """None for a kernel that multiplies nothing."""
    if choice.algorithm == "direct":
        return direct_arithmetic(kernel.conv, isa)
    if choice.algorithm == "depthwise":
        return lane_arithmetic(kernel.conv, isa)
    if choice.algorithm == "winograd":
        return winograd.arithmetic(kernel, isa)
    if choice.algorithm == "bit-serial":
        return population_counts(isa)
    return floats(isa) if choice.algorithm in ("product", "one-row") else None


def needed_multiply_adds(kernel: Kernel, choice: Choice) -> int:
    """What the algorithm cannot do without: Winograd needs fewer, and bit planes more."""
    if choice.algorithm == "bit-serial":
        return kernel.multiply_adds * kernel.conv.source_bits * kernel.conv.weight_bits
    if not choice.patch:
        return kernel.multiply_adds
    points = winograd.patch_count(kernel, choice.patch) * (choice.patch + 2) ** 2
    return points * kernel.src.channels * kernel.dst.channels
