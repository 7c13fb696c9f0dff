"""Batched products of two activations, each read in place with any strides."""

from collections.abc import Iterator
from math import prod

from tvm import tirx
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, share, tile_start
from bitsweep.compiler.backends.algorithm import Ranked
from bitsweep.compiler.backends.cpu import costs
from bitsweep.compiler.backends.cpu.algorithm import CpuAlgorithm
from bitsweep.compiler.backends.cpu.microkernels.arithmetic import floats
from bitsweep.compiler.backends.cpu.microkernels.interface import Offsets, Run
from bitsweep.compiler.backends.cpu.microkernels.vector import VectorMicrokernel
from bitsweep.compiler.backends.cpu.tiles import Tiles
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.backends.operators.batched_matmul import PATTERN, BatchedMatmul
from bitsweep.compiler.ir.kernel import Kernel


class PackedMatmul(CpuAlgorithm[BatchedMatmul, Tiles]):
    operator = BatchedMatmul
    choice_type = Tiles
    patterns = (PATTERN,)

    def multiplier(self, kernel: Kernel[BatchedMatmul]) -> VectorMicrokernel:
        return floats(self.machine)

    def choices(self, kernel: Kernel[BatchedMatmul]) -> Iterator[Ranked[Tiles]]:
        ukernel, (*batch, rows) = floats(self.machine), kernel.op.shape
        for pixels, blocks in costs.register_tiles(kernel, self.machine, ukernel):
            tiles, panels = -(-rows // pixels), kernel.dst.blocks // blocks
            for chunks in {1, min(self.threads, tiles)} if pixels <= rows else ():
                multiplying = tiles * costs.step_time(kernel, ukernel, pixels, blocks)
                time = panels * (multiplying + chunks * blocks * kernel.block)
                time *= costs.imbalance(prod(batch) * chunks * panels, self.threads)
                yield time, Tiles(self.name, pixels, blocks, chunks)

    def emit(self, writer: Writer, kernel: Kernel[BatchedMatmul], choice: Tiles) -> None:
        """A task copies a panel of one right matrix together, then multiplies rows by it."""
        op, dst, ukernel = kernel.op, kernel.dst, floats(self.machine)
        *batch, rows = op.shape
        left, right = writer.sources
        panels, width, chunks = (
            dst.blocks // choice.blocks,
            choice.blocks * kernel.block,
            choice.chunks,
        )
        with V.tasks(prod(batch) * chunks * panels, kernel.multiply_adds // ukernel.lanes) as task:
            matrix, chunk, panel = task // (chunks * panels), task // panels % chunks, task % panels
            position = [matrix // prod(batch[axis + 1 :]) % size for axis, size in enumerate(batch)]

            def start(first: int, strides: tuple[int, ...]) -> V.Index:
                steps = (index * stride for index, stride in zip(position, strides, strict=False))
                return T.Bind(sum(steps, T.int32(first)))

            left_start, right_start = (start(v.offset, v.strides) for v in (op.left, op.right))
            out_start, first_block = start(0, op.row_strides), T.Bind(panel * choice.blocks)
            packed = T.alloc_buffer((op.inner * width,), "float32")
            down, across = op.right.strides[-2:]
            with T.serial(op.inner) as k, T.serial(choice.blocks) as block:
                row, column = right_start + k * down, (first_block + block) * kernel.block
                if across == 1 and dst.channels % kernel.block == 0:
                    value = V.load(right, row + column, kernel.block)
                else:
                    columns = (
                        tirx.min(column + lane, dst.channels - 1) for lane in range(kernel.block)
                    )
                    value = V.join([right[row + index * across] for index in columns])
                V.store(packed, k * width + block * kernel.block, value)

            down, across = op.left.strides[-2:]
            with T.serial(*share(-(-rows // choice.pixels), chunk, chunks)) as index:
                first = tile_start(index, choice.pixels, rows)
                tile_rows = [first + i for i in range(choice.pixels)]

                def offsets(k: V.Index) -> Offsets:
                    return [left_start + row * down + k * across for row in tile_rows], k * width

                zeros = ukernel.zeros(choice.pixels, width // ukernel.lanes)
                tile = ukernel.multiply(zeros, left, packed, [Run(op.inner, offsets)])
                pixels = [Pixel(out_start + row * op.row_strides[-1], 0, 0, 0) for row in tile_rows]
                writer.write_tile(tile, pixels, first_block)
            with T.serial(choice.blocks) as block:
                writer.fill_halo(first_block + block, task // panels, prod(batch) * chunks)
