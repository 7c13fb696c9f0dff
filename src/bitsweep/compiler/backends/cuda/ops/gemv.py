"""A dense layer on one row, as in decoding. Its narrow weights are unpacked in registers."""

from collections.abc import Iterator

import numpy as np

from bitsweep.compiler.backends.algorithm import Constants, KernelData, Multiplier, Ranked
from bitsweep.compiler.backends.cuda.algorithm import CudaAlgorithm, Warps
from bitsweep.compiler.backends.cuda.ops.weights import Weights, arranged_weights, scalar_arithmetic
from bitsweep.compiler.backends.cuda.writer import CudaWriter
from bitsweep.compiler.ir.kernel import Conv, Kernel, Window
from bitsweep.compiler.ir.launch import CudaKernel
from bitsweep.compiler.ir.layout import NARROW_CHANNELS

TEMPLATE = "gemv.cuh"
_CHANNELS = 8
"""Of one block, whose warps each take four units of their weights at a time."""
_WARPS = (2, 4, 8, 16)


class Gemv(CudaAlgorithm[Conv, Warps]):
    operator = Conv
    choice_type = Warps
    is_exclusive = True

    def multiplier(self, kernel: Kernel[Conv]) -> Multiplier:
        return scalar_arithmetic(kernel)

    def choices(self, kernel: Kernel[Conv]) -> Iterator[Ranked[Warps]]:
        src = kernel.src
        is_dense = kernel.op.groups == 1
        is_one_row = kernel.window == Window() and src.pixels == 1 and not src.has_halo
        if kernel.is_open or not (is_dense and is_one_row and src.block > NARROW_CHANNELS):
            return
        stored = Weights(kernel)
        if src.block * np.dtype(stored.source_type).itemsize >= 16:
            units = stored.stages if stored.are_widened else stored.steps
            for warps in sorted(_WARPS, key=lambda warps: abs(np.log(4 * warps / units))):
                yield 0, Warps(self.name, warps)

    def constants(self, kernel: Kernel[Conv], choice: Warps, data: KernelData) -> Constants:
        return arranged_weights(kernel, data)

    def emit(self, writer: CudaWriter, kernel: Kernel[Conv], choice: Warps) -> None:
        blocks, threads = kernel.dst.blocks * kernel.block // _CHANNELS, 32 * choice.warps
        launched = CudaKernel((), f"bs::gemv<K, {threads}>(k);", blocks, threads)
        writer.launch(launched, Weights(kernel).members(writer))
