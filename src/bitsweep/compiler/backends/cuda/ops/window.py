"""Depthwise convolution and pooling, with a thread for each quad or strip that they write."""

from collections.abc import Iterator

import numpy as np

from bitsweep.compiler.backends.cuda.gpu import Gpu
from bitsweep.compiler.backends.cuda.ops.weights import require_known_types
from bitsweep.compiler.backends.cuda.writer import QUAD, CudaWriter, listed
from bitsweep.compiler.backends.interface import Algorithm, Constants, Multiplier, Ranked
from bitsweep.compiler.backends.patterns import POOLING
from bitsweep.compiler.ir.kernel import Choice, Kernel, Pool
from bitsweep.compiler.ir.launch import CudaKernel
from bitsweep.compiler.ir.layout import NO_MARGINS, Layout

TEMPLATE = "window.cuh"
_THREADS = 256
_BUSY_THREADS = 512
"""With fewer than so many, a multiprocessor waits for memory."""
_LARGE_WINDOW = 64


def strips(layout: Layout, pixels: int = 1) -> int:
    quads = layout.blocks * layout.block // QUAD
    return layout.batch * quads * layout.height * -(-layout.width // pixels)


def one_thread_each(body: str, count: int) -> CudaKernel:
    return CudaKernel((), body, -(-count // _THREADS), _THREADS)


def _depthwise_choices(kernel: Kernel, gpu: Gpu, _threads: int) -> Iterator[Ranked]:
    """A longer strip reads less, and leaves fewer threads."""
    for pixels in (1, 2, 4) if kernel.is_depthwise else ():
        if pixels <= kernel.dst.width:
            threads = max(strips(kernel.dst, pixels), _BUSY_THREADS * gpu.multiprocessors)
            yield threads * (pixels + 1), Choice("depthwise", pixels)


def _depthwise_weights(
    kernel: Kernel, _choice: Choice, _gpu: Gpu, weights: np.ndarray, _scales: None
) -> Constants:
    require_known_types(kernel)
    by_tap = weights.reshape(len(weights), -1).T
    padded = np.pad(by_tap, ((0, 0), (0, -len(weights) % kernel.block)))
    return {"weights": padded.astype(np.int32 if kernel.is_integer else np.float32).ravel()}


def _emit_depthwise(writer: CudaWriter, kernel: Kernel, choice: Choice, _gpu: Gpu) -> None:
    body = f"bs::depthwise<K, {choice.pixels}>(k);"
    writer.launch(one_thread_each(body, strips(kernel.dst, choice.pixels)))


def _arithmetic(kernel: Kernel, _gpu: Gpu) -> Multiplier:
    if kernel.is_integer:
        return Multiplier("int32 multiply-add", kind="int32")
    return Multiplier("float32 multiply-add", kind="fp32")


def _emit_pool(writer: CudaWriter, kernel: Kernel[Pool], _choice: Choice, _gpu: Gpu) -> None:
    pool, src = kernel.op, kernel.src
    top, left, bottom, right = pool.window.padding if pool.counts_padding else NO_MARGINS
    bounds = -top, -left, src.height + bottom, src.width + right
    is_shared = pool.window.taps >= _LARGE_WINDOW
    body = f"bs::pool<{listed('K', pool.reduction == 'mean', is_shared, *bounds)}>(k);"
    writer.launch(one_thread_each(body, strips(kernel.dst) * (32 if is_shared else 1)))


DEPTHWISE = Algorithm(_depthwise_choices, _emit_depthwise, (), _depthwise_weights, _arithmetic)
POOL = Algorithm(
    lambda kernel, *_: [(1, Choice("window"))] * isinstance(kernel.op, Pool), _emit_pool, (POOLING,)
)
