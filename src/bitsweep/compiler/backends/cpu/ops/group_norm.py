"""Group norm, from moments that the threads sum by rows."""

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, load_block, share
from bitsweep.compiler.backends.cpu.algorithm import RowAlgorithm, RowChunks
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.backends.operators.group_norm import PATTERN, GroupNorm
from bitsweep.compiler.ir.kernel import Kernel
from bitsweep.compiler.ir.layout import Layout


def _moments(writer: Writer, src: Layout, chunks: int) -> Buffer:
    """As [image][chunk][sum, sum of squares][channel]. Each image's rows are cut into chunks.

    A row is summed about its own mean, and the rows in float64, so no digits cancel.
    """
    lanes, channels = src.block, src.blocks * src.block
    moments = T.alloc_buffer((src.batch * chunks * 2 * channels,), "float64")
    with V.tasks(src.batch * chunks * src.blocks, src.count) as task:
        part, block = T.Bind(task // src.blocks), T.Bind(task % src.blocks)
        total, squares = (V.Register(V.splat(0, "float64", lanes)) for _ in range(2))
        with T.serial(*share(src.height, part % chunks, chunks)) as y:
            row, first, second = (V.Register(V.splat(0, "float32", lanes)) for _ in range(3))

            def read(x: V.Index) -> Expr:
                return load_block(writer.source, src, block, Pixel(part // chunks, y, x))

            with T.serial(writer.hidden(src.width)) as x:
                row.set(row.get() + read(x))
            row.set(row.get() * V.like(row.get(), 1 / src.width))
            with T.serial(writer.hidden(src.width)) as x:
                centred = V.held(read(x) - row.get())
                first.set(first.get() + centred)
                second.set(second.get() + centred * centred)
            mean, rest, spread = (V.held(V.cast("float64", e.get())) for e in (row, first, second))
            whole = V.held(mean * V.like(mean, src.width) + rest)
            total.set(total.get() + whole)
            squares.set(squares.get() + spread + mean * (whole + rest))
        for index, moment in enumerate((total, squares)):
            V.store(moments, (2 * part + index) * channels + block * lanes, moment.get())
    return moments


def _statistics(moments: Buffer, kernel: Kernel[GroupNorm], chunks: int) -> Buffer:
    """As [image][mean, gain][channel], with zeros past the last channel."""
    src, op = kernel.src, kernel.op
    size, channels = src.channels // op.groups, src.blocks * src.block
    count = tirx.const(size * src.height * src.width, "float64")
    found = T.alloc_buffer((src.batch * 2 * channels,), "float32")
    with T.serial(src.batch * 2) as row:
        V.store(found, (row + 1) * channels - src.block, V.splat(0, "float32", src.block))
    with T.serial(src.batch) as image, T.serial(op.groups) as group:
        sums = [V.Register(tirx.const(0, "float64")) for _ in range(2)]
        with T.serial(chunks) as chunk, T.serial(size) as channel:
            for index, moment in enumerate(sums):
                start = (2 * (image * chunks + chunk) + index) * channels
                moment.set(moment.get() + moments[start + group * size + channel])
        mean = V.held(sums[0].get() / count)
        variance = V.held(tirx.abs(sums[1].get() / count - mean * mean))
        gain = V.held(V.like(mean, 1) / tirx.sqrt(variance + V.like(mean, op.epsilon)))
        with T.serial(size) as channel:
            for index, value in enumerate((mean, gain)):
                place = (2 * image + index) * channels + group * size + channel
                V.store(found, place, V.cast("float32", value))
    return found


class GroupNormalization(RowAlgorithm[GroupNorm]):
    operator = GroupNorm
    patterns = (PATTERN,)

    def emit(self, writer: Writer, kernel: Kernel[GroupNorm], choice: RowChunks) -> None:
        src, lanes = kernel.src, kernel.block
        chunks = min(max(choice.chunks // src.batch, 1), src.height)
        found = _statistics(_moments(writer, src, chunks), kernel, chunks)
        with writer.row_tasks(choice.chunks, src.count) as task, task.rows() as (image, y):
            mean, gain = (
                V.held(
                    V.load(found, ((2 * image + index) * src.blocks + task.block) * lanes, lanes)
                )
                for index in range(2)
            )

            def normal(x: V.Index) -> Expr:
                return (
                    load_block(writer.source, src, task.block, Pixel(image, y, x)) - mean
                ) * gain

            writer.write_row(task, image, y, normal)
