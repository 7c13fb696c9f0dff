"""The weights of a direct convolution or a GEMV, in panels of so many channel `blocks`."""

import numpy as np

from bitsweep.compiler.backends.algorithm import Constants, KernelData
from bitsweep.compiler.backends.cpu.microkernels.interface import Microkernel
from bitsweep.compiler.ir.kernel import Kernel
from bitsweep.compiler.ir.packing import Packing
from bitsweep.compiler.ir.panels import Panels, weight_rows
from bitsweep.formats import FORMATS


def window_row_size(kernel: Kernel, width: int, depth: int) -> int:
    return -(-kernel.conv.window.size[1] * kernel.src.block // depth) * depth * width


def panel_packing(kernel: Kernel, blocks: int, ukernel: Microkernel) -> Packing | None:
    """None if the weights are multiplied as they are stored."""
    conv, width = kernel.conv, blocks * kernel.block
    if not conv.weights.storage or ukernel.kind == "bf16":
        return None
    size = (
        Panels(kernel, width).span
        * conv.window.size[0]
        * window_row_size(kernel, width, ukernel.depth)
    )
    rows, lanes = size // (width * ukernel.depth), kernel.block * ukernel.depth
    return Packing(
        conv.weights.storage, rows, blocks, lanes, ukernel.depth, kernel.block, conv.window.taps
    )


def panel_weights(kernel: Kernel, blocks: int, ukernel: Microkernel, data: KernelData) -> Constants:
    (weights,) = data.weights
    ordered = weight_rows(kernel, weights, blocks * kernel.block, ukernel.depth).ravel()
    if packing := panel_packing(kernel, blocks, ukernel):
        return packing.encode(ordered, weights, data.scales)
    if ukernel.kind == "bf16":
        ordered = ordered.astype(FORMATS["bfloat16"].weights).view(np.uint16)
    return {"weights": ordered}
