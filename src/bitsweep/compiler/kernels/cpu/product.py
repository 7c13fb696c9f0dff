"""Batched products of two activations, each read in place with any strides."""

from __future__ import annotations

from math import prod

from tvm import tirx
from tvm.tirx.script import builder as T

from bitsweep.compiler.kernels.cpu.addressing import Pixel, share, tile_start
from bitsweep.compiler.kernels.cpu.arithmetic import floats
from bitsweep.compiler.kernels.cpu.frame import Frame
from bitsweep.compiler.kernels.cpu.isa import InstructionSet
from bitsweep.compiler.kernels.cpu.vectors import Index, Register, join, load, splat, store, tasks
from bitsweep.compiler.kernels.layout import block_size
from bitsweep.compiler.kernels.spec import Choice, Kernel, Product


def emit(frame: Frame, kernel: Kernel, choice: Choice, isa: InstructionSet) -> None:
    """A task copies a panel of one right matrix together, then multiplies rows by it."""
    op, dst, math = kernel.op, kernel.dst, floats(isa)
    if not isinstance(op, Product):
        raise TypeError(f"{op} is not a product")
    *batch, rows = op.shape
    left, right = frame.sources
    panels, width, chunks = dst.blocks // choice.blocks, choice.blocks * block_size(), choice.chunks
    with tasks(prod(batch) * chunks * panels, kernel.multiply_adds // math.lanes) as task:
        matrix, chunk, panel = task // (chunks * panels), task // panels % chunks, task % panels
        place = [matrix // prod(batch[axis + 1 :]) % size for axis, size in enumerate(batch)]

        def start(first: int, strides: tuple[int, ...]) -> Index:
            steps = (index * stride for index, stride in zip(place, strides, strict=False))
            return T.Bind(sum(steps, T.int32(first)))

        left_start, right_start = (start(v.offset, v.strides) for v in (op.left, op.right))
        out_start, first_block = start(0, op.row_strides), T.Bind(panel * choice.blocks)
        packed = T.alloc_buffer((op.inner * width,), "float32")
        down, across = op.right.strides[-2:]
        with T.serial(op.inner) as k, T.serial(choice.blocks) as block:
            row, column = right_start + k * down, (first_block + block) * block_size()
            if across == 1 and dst.channels % block_size() == 0:
                value = load(right, row + column)
            else:
                columns = (
                    tirx.min(column + lane, dst.channels - 1) for lane in range(block_size())
                )
                value = join([right[row + each * across] for each in columns])
            store(packed, k * width + block * block_size(), value)

        down, across = op.left.strides[-2:]
        with T.serial(*share(-(-rows // choice.pixels), chunk, chunks)) as index:
            first = tile_start(index, choice.pixels, rows)
            own = [first + i for i in range(choice.pixels)]
            zero = splat(0, "float32", math.lanes)
            tile = [[Register(zero) for _ in range(width // math.lanes)] for _ in own]
            with T.serial(op.inner) as k:
                places = [left_start + row * down + k * across for row in own]
                math.step(tile, left, places, packed, k * width)
            pixels = [Pixel(out_start + row * op.row_strides[-1], 0, 0, 0) for row in own]
            frame.write_tile(tile, pixels, first_block)
        with T.serial(choice.blocks) as block:
            frame.fill_halo(first_block + block, task // panels, prod(batch) * chunks)
