"""A blockwise layer's many rows, such as a prompt's, on a matrix unit.

Each block has its own scales, so it is a product of its own, half as deep as a tile can be. The
vectors scale one block's sums while the matrix unit multiplies the next.
"""

from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel
from bitsweep.compiler.backends.algorithm import Ranked
from bitsweep.compiler.backends.cpu import costs
from bitsweep.compiler.backends.cpu.block_rounding import RoundedBlocks
from bitsweep.compiler.backends.cpu.microkernels import amx
from bitsweep.compiler.backends.cpu.microkernels.interface import Offsets, Run
from bitsweep.compiler.backends.cpu.ops import blockwise
from bitsweep.compiler.backends.cpu.tiles import PixelTiles
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.ir.kernel import Conv, Kernel
from bitsweep.formats import ACTIVATION_BLOCK


class BlockwiseTiles(blockwise.Blockwise):
    def multiplier(self, kernel: Kernel[Conv]) -> amx.MatrixUnit:
        return amx.code_tiles(self.machine)

    def choices(self, kernel: Kernel[Conv]) -> Iterator[Ranked[PixelTiles]]:
        """The tuner tries the vectors' choices next."""
        if not self.machine.has_tiles or kernel.dst.batch < amx.ROWS:
            return
        if not (on_vectors := list(self.on_vectors().choices(kernel))):
            return
        tiles = costs.register_tiles(kernel, self.machine, self.multiplier(kernel))
        rows, blocks = max(tile for tile in tiles if tile[0] <= kernel.dst.batch)
        _, first = on_vectors[0]
        yield 1, replace(first, algorithm=self.name, pixels=rows, blocks=blocks)
        yield from on_vectors

    def emit(self, writer: Writer, kernel: Kernel[Conv], choice: PixelTiles) -> None:
        unit = self.multiplier(kernel)
        unit.declare()
        _Emitter(writer, kernel, choice, self.machine, unit).emit()


class _Emitter(blockwise.Emitter[amx.MatrixUnit]):
    def task(
        self, source: RoundedBlocks, panel: blockwise.Panel, first: V.Index, last: V.Index
    ) -> None:
        count = self.choice.pixels * self.choice.blocks * self.kernel.block
        sums, totals = amx.tile_memory(count, "int32"), amx.tile_memory(count, "float32")
        with self.ukernel.configured(), T.serial(first, last) as tile:
            self._tile(source, panel, tile, sums, totals)

    def _tile(
        self,
        source: RoundedBlocks,
        panel: blockwise.Panel,
        tile: V.Index,
        sums: Buffer,
        totals: Buffer,
    ) -> None:
        unit, height, lanes = self.ukernel, self.choice.pixels, self.ukernel.lanes
        blocks = self.kernel.src.channels // ACTIVATION_BLOCK
        vectors = self.choice.blocks * self.vectors
        # The last tile's spare rows cost the vectors nothing.
        used = T.Bind(tirx.min(height, self.rows - tile * height) + self.writer.hidden(0))

        def scale(block: V.Index, rows: V.Index) -> None:
            scalers = [self.scaler(source, panel, block, vector) for vector in range(vectors)]
            with T.serial(rows) as row:
                for vector, scaled in enumerate(scalers):
                    at, entry = (row * vectors + vector) * lanes, (tile * blocks + block) * height
                    more = scaled(V.load(sums, at, lanes), entry + row)
                    V.store(totals, at, V.load(totals, at, lanes) + more)

        def runs(block: V.Index) -> Iterator[Run]:
            def offsets(step: V.Index) -> Offsets:
                first = (tile * blocks + block) * height * ACTIVATION_BLOCK + step * unit.depth
                rows = [first + row * ACTIVATION_BLOCK for row in range(height)]
                return rows, panel.start + (block * unit.steps + step) * self.step_bytes

            yield Run(unit.steps, offsets)
            with V.when(block > 0):
                scale(block - 1, used)

        if self.choice.blocks > 1:
            unit = replace(unit, column_stride=panel.size)
        with T.serial(used * vectors) as vector:
            V.store(totals, vector * lanes, V.splat(0, "float32", lanes))
        with T.serial(self.writer.hidden(blocks)) as block:
            unit.multiply_into(sums, height, vectors, source.steps, panel.codes, runs(block))
        scale(blocks - 1, used)
        with T.serial(used) as row:
            values = [
                V.Register(V.load(totals, (row * vectors + vector) * lanes, lanes))
                for vector in range(vectors)
            ]
            pixel = Pixel(tile * height + row, 0, 0, 0)
            self.writer.write_tile([values], [pixel], panel.first_block)
