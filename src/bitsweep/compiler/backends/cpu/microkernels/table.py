"""Which microkernel a convolution or a dense layer gets."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from bitsweep.compiler.backends.cpu.instruction_sets import InstructionSet
from bitsweep.compiler.backends.cpu.microkernels import amx, arithmetic, neon
from bitsweep.compiler.backends.cpu.microkernels.interface import Microkernel
from bitsweep.compiler.backends.cpu.microkernels.vector import VectorMicrokernel
from bitsweep.compiler.ir.kernel import Conv, Kernel


class MicrokernelRow(NamedTuple):
    """It `suits` a kernel if it is exact for its operands, and has a tile that fits its shape."""

    suits: Callable[[Kernel[Conv], InstructionSet], object]
    make: Callable[[InstructionSet], Microkernel]


def small_bytes(isa: InstructionSet) -> VectorMicrokernel:
    """For bytes of which no pair of products overflows 16 bits."""
    if isa.byte_dot:
        return arithmetic.byte_dot(isa)
    if isa.widening:
        return neon.byte_arithmetic(isa)
    return arithmetic.byte_pairs(isa) if isa.byte_pairs else _any_integers(isa)


def _any_integers(isa: InstructionSet) -> VectorMicrokernel:
    return arithmetic.widened_bytes(isa) if isa.word_pairs else arithmetic.portable_integers(isa)


def _long_sums(isa: InstructionSet) -> VectorMicrokernel:
    return arithmetic.long_words(isa) if isa.word_pairs else arithmetic.long_integers(isa)


def _has_bfloats(kernel: Kernel[Conv], isa: InstructionSet) -> bool:
    return bool(isa.bfloat_dot) and kernel.half_source == "bfloat16"


def _has_bytes(kernel: Kernel[Conv]) -> bool:
    return kernel.op.weights.dtype == "int8"


def _has_bfloat_tiles(kernel: Kernel[Conv], isa: InstructionSet) -> bool:
    return isa.has_tiles and kernel.half_source == "bfloat16"


def _has_byte_tiles(kernel: Kernel[Conv], isa: InstructionSet) -> bool:
    return isa.has_tiles and _has_bytes(kernel) and kernel.op.sums.bits <= 32


MICROKERNELS = [
    MicrokernelRow(_has_bfloat_tiles, amx.bfloat_tiles),
    MicrokernelRow(_has_byte_tiles, amx.byte_tiles),
    MicrokernelRow(_has_bfloats, arithmetic.bfloat_dot),
    MicrokernelRow(lambda kernel, _: kernel.op.weights.dtype == "float32", arithmetic.floats),
    MicrokernelRow(lambda kernel, _: kernel.op.sums.bits > 32, _long_sums),
    MicrokernelRow(lambda kernel, isa: _has_bytes(kernel) and isa.byte_dot, arithmetic.byte_dot),
    MicrokernelRow(lambda kernel, isa: _has_bytes(kernel) and isa.widening, neon.byte_arithmetic),
    MicrokernelRow(lambda kernel, _: kernel.op.sums.pairs_fit, small_bytes),
    MicrokernelRow(lambda _kernel, _isa: True, _any_integers),
]
"""A kernel gets the first that suits it."""


def microkernel_for(kernel: Kernel[Conv], isa: InstructionSet) -> Microkernel:
    """One that reads the source where it lies."""
    return next(made for made in _suiting(kernel, isa) if not isinstance(made, amx.MatrixUnit))


def matrix_unit_for(kernel: Kernel[Conv], isa: InstructionSet) -> amx.MatrixUnit | None:
    """One that needs the source packed. The cost model or the tuner says whether that pays."""
    first = next(_suiting(kernel, isa))
    return first if isinstance(first, amx.MatrixUnit) else None


def _suiting(kernel: Kernel[Conv], isa: InstructionSet) -> Iterator[Microkernel]:
    return (row.make(isa) for row in MICROKERNELS if row.suits(kernel, isa))
