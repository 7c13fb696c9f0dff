"""Concatenation along the channels, from blocked tensors to a blocked one, with an epilogue."""

from functools import partial
from itertools import accumulate

from tvm import tirx
from tvm.ir import Call, Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, load_block
from bitsweep.compiler.backends.cpu.algorithm import RowAlgorithm, RowChunks
from bitsweep.compiler.backends.cpu.writer import RowTask, Writer
from bitsweep.compiler.backends.patterns import Pattern, as_image, axes_of
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.ir.kernel import Concat, Kernel
from bitsweep.compiler.ir.layout import Layout
from bitsweep.compiler.ir.moves import is_move

_Part = tuple[Buffer, Layout, int]
"""A source, and its first channel in the result."""


def _copy_block(writer: Writer, task: RowTask, source: Buffer, layout: Layout, start: int) -> None:
    block = task.block - start // layout.block
    with V.when(tirx.all(block >= 0, block < layout.blocks)), task.rows() as (image, y):
        read = partial(load_block, source, layout, block)
        writer.write_row(task, image, y, lambda x: read(Pixel(image, y, x)))


def _shift_lanes(writer: Writer, task: RowTask, parts: list[_Part]) -> None:
    """Each source block that reaches into the result's is stored, shifted, over a wider one.

    They are stored in order, so each overwrites the unused lanes of the one before.
    """
    lanes = task.dst.block
    dtype, pitch, width = parts[0][1].dtype, 3 * lanes, writer.hidden(task.dst.width)
    dtype = dtype if all(layout.dtype == dtype for _, layout, _ in parts) else "float32"
    row = T.alloc_buffer((task.dst.width * pitch,), dtype)
    with T.serial(width) as x:
        V.store(row, x * pitch + lanes, V.splat(0, dtype, lanes))
    with task.rows() as (image, y):
        for source, layout, start in parts:
            straddles = int(start % lanes > 0)
            with T.serial(1 - straddles, 2) as side:
                block = task.block - start // lanes + side - 1
                with V.when(tirx.all(block >= 0, block < layout.blocks)), T.serial(width) as x:
                    value = V.cast(dtype, load_block(source, layout, block, Pixel(image, y, x)))
                    V.store(row, x * pitch + side * lanes + start % lanes, value)
        writer.write_row(task, image, y, lambda x: V.load(row, x * pitch + lanes, lanes))


def _parts(graph: Graph, call: Call) -> list[Expr]:
    return list(graph.value(call.args[0]).fields)


def _build(graph: Graph, call: Call, block: int) -> KernelCall:
    parts = tuple(_parts(graph, call))
    src, *others = (as_image(part, block) for part in parts)
    return KernelCall(Kernel(Concat(len(parts)), src, as_image(call, block), tuple(others)), parts)


def _refusal(graph: Graph, call: Call) -> str | None:
    if call.ty.ndim != 4 or axes_of(call.attrs.axis, 4) != [1]:
        return "it does not join the channels of images"
    is_rearranged = all(is_move(graph, graph.value(part)) for part in _parts(graph, call))
    return "its parts are rearranged in the plain layout" if is_rearranged else None


class Concatenation(RowAlgorithm[Concat]):
    operator = Concat
    patterns = (Pattern(("concat",), _build, _refusal, sources=_parts, opens=lambda _: "images"),)

    def emit(self, writer: Writer, kernel: Kernel[Concat], choice: RowChunks) -> None:
        starts = [0, *accumulate(source.channels for source in kernel.sources[:-1])]
        parts = list(zip(writer.sources, kernel.sources, starts, strict=True))
        with writer.row_tasks(choice.chunks, kernel.dst.count) as task:
            if any(start % kernel.block for start in starts):
                _shift_lanes(writer, task, parts)
            else:
                for part in parts:
                    _copy_block(writer, task, *part)
