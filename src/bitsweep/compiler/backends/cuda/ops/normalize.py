"""Softmax, and layer, RMS and group norm."""

from collections.abc import Iterator
from math import lcm

from bitsweep.compiler.backends.cuda.gpu import Gpu
from bitsweep.compiler.backends.cuda.writer import QUAD, CudaWriter, listed
from bitsweep.compiler.backends.interface import Algorithm, Ranked
from bitsweep.compiler.backends.operators import group_norm, normalize
from bitsweep.compiler.ir.kernel import Choice, Kernel
from bitsweep.compiler.ir.launch import CudaKernel

TEMPLATE = "normalize.cuh"
_FUNCTIONS = {"softmax": "bs::kSoftmax", "layer_norm": "bs::kLayerNorm", "rms_norm": "bs::kRmsNorm"}
_WARPS, _GROUP_THREADS = 8, 512


def _choices(kernel: Kernel, gpu: Gpu, _threads: int) -> Iterator[Ranked]:
    """A pixel gets one warp, or a block of them if that leaves multiprocessors idle."""
    if isinstance(kernel.op, normalize.Normalize):
        is_wide = kernel.src.channels > 2 * 32 * QUAD
        are_few = kernel.src.pixels < _WARPS * gpu.multiprocessors
        yield 1, Choice("normalize", chunks=1)
        yield 0 if is_wide and are_few else 2, Choice("normalize", chunks=_WARPS)


def _emit(
    writer: CudaWriter, kernel: Kernel[normalize.Normalize], choice: Choice, _gpu: Gpu
) -> None:
    arguments = listed("K", _FUNCTIONS[kernel.op.function], 32 * choice.chunks)
    body = f"bs::normalize<{arguments}>(k, {kernel.op.epsilon}f);"
    writer.launch(
        CudaKernel((), body, -(-kernel.src.pixels * choice.chunks // _WARPS), 32 * _WARPS)
    )


def _emit_groups(
    writer: CudaWriter, kernel: Kernel[group_norm.GroupNorm], _choice: Choice, _gpu: Gpu
) -> None:
    src, size = kernel.src, kernel.src.channels // kernel.op.groups
    span = lcm(size, QUAD)
    body = f"bs::group_norm<{listed('K', size, span, _GROUP_THREADS)}>(k, {kernel.op.epsilon}f);"
    blocks = src.batch * -(-src.blocks * src.block // span)
    writer.launch(CudaKernel((), body, blocks, _GROUP_THREADS))


ALGORITHM = Algorithm(_choices, _emit, (normalize.PATTERN,))
GROUP_NORM = Algorithm(
    lambda kernel, *_: [(1, Choice("group-norm"))] * isinstance(kernel.op, group_norm.GroupNorm),
    _emit_groups,
    (group_norm.PATTERN,),
)
