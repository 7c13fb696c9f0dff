"""Products of two activations, such as attention's."""

from collections.abc import Iterator, Sequence
from math import prod

from bitsweep.compiler.backends.cuda.gpu import Gpu
from bitsweep.compiler.backends.cuda.ops.weights import FRAGMENT
from bitsweep.compiler.backends.cuda.writer import CudaWriter, listed
from bitsweep.compiler.backends.interface import Algorithm, Multiplier, Ranked
from bitsweep.compiler.backends.operators.batched_matmul import PATTERN, BatchedMatmul
from bitsweep.compiler.ir.kernel import Choice, Kernel
from bitsweep.compiler.ir.launch import CudaKernel

TEMPLATE = "batched_matmul.cuh"
_ROWS, _THREADS, _LINE_BYTES = 64, 128, 2 * 80


def _tiles(kernel: Kernel[BatchedMatmul], blocks: int) -> int:
    *batch, rows = kernel.op.shape
    panels = -(-kernel.dst.blocks * kernel.block // (FRAGMENT * blocks))
    return prod(batch) * -(-rows // _ROWS) * panels


def _choices(kernel: Kernel, gpu: Gpu, _threads: int) -> Iterator[Ranked]:
    for blocks in (1, 2, 4) if isinstance(kernel.op, BatchedMatmul) else ():
        tiles = max(_tiles(kernel, blocks), 2 * gpu.multiprocessors)
        yield tiles * (blocks + 1), Choice("product", _ROWS, blocks)


def _emit(writer: CudaWriter, kernel: Kernel[BatchedMatmul], choice: Choice, gpu: Gpu) -> None:
    op = kernel.op
    *batch, rows = op.shape

    def start(name: str, first: int, strides: Sequence[int]) -> str:
        terms = (
            f" + matrix / {prod(batch[axis + 1 :])} % {size} * {stride}"
            for axis, (size, stride) in enumerate(zip(batch, strides, strict=False))
        )
        total = f"{first}{''.join(terms)}"
        return f"BITSWEEP_INLINE int {name}_start(int matrix) const {{ return {total}; }}"

    sizes = {"rows": rows, "inner": op.inner, "out_down": op.row_strides[-1]}
    members = [start("out", 0, op.row_strides)]
    for name, view in (("left", op.left), ("right", op.right)):
        sizes[f"{name}_down"], sizes[f"{name}_across"] = view.strides[-2:]
        members.append(start(name, view.offset, view.strides))
    members += [f"static constexpr int {name} = {size};" for name, size in sizes.items()]
    body = f"bs::batched_matmul<{listed('K', gpu.has_mma, choice.blocks)}>(k);"
    shared = (_ROWS + FRAGMENT * choice.blocks) * _LINE_BYTES
    writer.launch(CudaKernel((), body, _tiles(kernel, choice.blocks), _THREADS, shared), members)


def _arithmetic(_kernel: Kernel, gpu: Gpu) -> Multiplier:
    how = "as three tf32 products on tensor cores" if gpu.has_mma else "multiply-add"
    return Multiplier(f"float32 {how}", kind="fp32")


ALGORITHM = Algorithm(_choices, _emit, (PATTERN,), arithmetic=_arithmetic)
