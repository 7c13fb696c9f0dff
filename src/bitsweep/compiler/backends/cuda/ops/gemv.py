"""A dense layer on one row, as in decoding. Its narrow weights are unpacked in registers."""

from collections.abc import Iterator

import numpy as np

from bitsweep.compiler.backends.cuda.gpu import Gpu
from bitsweep.compiler.backends.cuda.ops import weights
from bitsweep.compiler.backends.cuda.ops.weights import Weights
from bitsweep.compiler.backends.cuda.writer import CudaWriter
from bitsweep.compiler.backends.interface import Algorithm, Ranked
from bitsweep.compiler.ir.kernel import Choice, Conv, Kernel, Window
from bitsweep.compiler.ir.launch import CudaKernel
from bitsweep.compiler.ir.layout import NARROW_CHANNELS

TEMPLATE = "gemv.cuh"
_CHANNELS = 8
"""Of one block, whose warps each take four units of their weights at a time."""
_WARPS = (2, 4, 8, 16)


def _choices(kernel: Kernel, _gpu: Gpu, _threads: int) -> Iterator[Ranked]:
    src = kernel.src
    is_dense = isinstance(kernel.op, Conv) and kernel.op.groups == 1
    is_one_row = kernel.window == Window() and src.pixels == 1 and not src.has_halo
    if not (is_dense and is_one_row and src.block > NARROW_CHANNELS):
        return
    own = Weights(kernel)
    if src.block * np.dtype(own.source_type).itemsize >= 16:
        units = own.stages if own.are_widened else own.steps
        for warps in sorted(_WARPS, key=lambda warps: abs(np.log(4 * warps / units))):
            yield 0, Choice("one-row", chunks=warps)


def _emit(writer: CudaWriter, kernel: Kernel, choice: Choice, _gpu: Gpu) -> None:
    blocks, threads = kernel.dst.blocks * kernel.block // _CHANNELS, 32 * choice.chunks
    launched = CudaKernel((), f"bs::gemv<K, {threads}>(k);", blocks, threads)
    writer.launch(launched, Weights(kernel).members(writer))


ALGORITHM = Algorithm(
    _choices, _emit, (), weights.constants, weights.scalar_arithmetic, is_exclusive=True
)
