"""Products of two activations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Self

from tvm.ir import Call

from bitsweep.compiler.backends.operators.views import View, origin_of
from bitsweep.compiler.backends.patterns import NO_MATRIX, Pattern, as_rows
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.constants import is_constant
from bitsweep.compiler.ir.epilogue import Step
from bitsweep.compiler.ir.graph import Graph, sizes_of
from bitsweep.compiler.ir.kernel import Kernel, Operator


@dataclass(frozen=True)
class BatchedMatmul(Operator):
    """Multiplies matrices from two sources. The result's columns are the channels.

    `shape` is the batch's axes and then the rows. The result is stored with these in `order`.
    """

    shape: tuple[int, ...]
    order: tuple[int, ...]
    inner: int
    left: View
    right: View

    def names(self, kernel: Kernel) -> tuple[str, str]:
        return f"matmul_{self.inner}to{kernel.dst.channels}", str(kernel.dst.pixels)

    @property
    def sources(self) -> int:
        return 2

    def multiply_adds(self, kernel: Kernel) -> int:
        return self.inner * kernel.dst.channels * kernel.dst.pixels

    def source_bytes(self, kernel: Kernel) -> int:
        """Less what lies outside its views."""
        return 4 * prod(self.shape[:-1]) * self.inner * (self.shape[-1] + kernel.dst.channels)

    def matrix_product(self, kernel: Kernel) -> tuple[int, int, int, int]:
        return prod(self.shape[:-1]), self.shape[-1], kernel.dst.channels, self.inner

    def permuted(self, axes: Sequence[int]) -> Self:
        return replace(self, order=tuple(self.order[axis] for axis in axes))

    @property
    def row_strides(self) -> tuple[int, ...]:
        later = (self.order[self.order.index(axis) + 1 :] for axis in range(len(self.shape)))
        return tuple(prod(self.shape[axis] for axis in axes) for axes in later)


def _build(graph: Graph, call: Call, block: int) -> KernelCall:
    left, right = (origin_of(graph, source, block) for source in call.args)
    shape, inner = tuple(sizes_of(call)[:-1]), sizes_of(call.args[0])[-1]
    op = BatchedMatmul(
        shape, tuple(range(len(shape))), inner, left.view(shape[:-1]), right.view(shape[:-1])
    )
    dst, axis = as_rows(call, block)
    steps = (Step.of("affine", left.gain * right.gain, 0),)
    kernel = Kernel(op, left.layout, dst, (right.layout,))
    return KernelCall(kernel, (left.tensor, right.tensor), None, steps, axis)


PATTERN = Pattern(
    ("matmul",),
    _build,
    lambda _, call: NO_MATRIX if min(matrix.ty.ndim for matrix in call.args) < 2 else None,
    when=lambda graph, call: not is_constant(graph, call.args[1]),
    sources=lambda _, call: list(call.args),
)
