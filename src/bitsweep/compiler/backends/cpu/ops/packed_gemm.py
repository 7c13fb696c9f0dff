"""Convolution and dense layers on a matrix unit, for any shape, stride, dilation and grouping.

A task copies its band of the source into cells, and then multiplies it by one panel of weights
after another. The copy is a small part of the work, and it leaves the tensors' layouts as they are,
so any layer may take the vectors instead.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import share
from bitsweep.compiler.backends.algorithm import Constants, KernelData, Ranked
from bitsweep.compiler.backends.cpu import costs
from bitsweep.compiler.backends.cpu.algorithm import CpuAlgorithm
from bitsweep.compiler.backends.cpu.cells import PIECE, Cells
from bitsweep.compiler.backends.cpu.dequantize import unpacked
from bitsweep.compiler.backends.cpu.microkernels import bfloat
from bitsweep.compiler.backends.cpu.microkernels.amx import ROW_BYTES, MatrixUnit, tile_memory
from bitsweep.compiler.backends.cpu.microkernels.interface import Offsets, Run
from bitsweep.compiler.backends.cpu.microkernels.table import matrix_unit_for
from bitsweep.compiler.backends.cpu.tiles import Tiles
from bitsweep.compiler.backends.cpu.weight_panels import panel_packing, panel_weights
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.ir.kernel import Conv, Kernel
from bitsweep.compiler.ir.panels import Panels

_CACHE_LINE = 64
_BAND_BYTES = 896 * 1024
"""Of a level-2 cache of 2 MB. Each band reads all the weights, so deep layers need long ones."""
_TOGETHER = 4
"""Pixels that go through the epilogue as a group."""


@dataclass(frozen=True)
class GemmChoice(Tiles):
    """A task has one of the `chunks` of pixels, and one of the `parts` of the output channels."""

    parts: int = 1

    def details(self) -> list[str]:
        return [*super().details(), f"{self.parts} parts"]


@dataclass(frozen=True)
class _Plan:
    """The sizes that follow from a choice. Those of a dynamic batch are for its usual size."""

    cells: Cells
    choice: GemmChoice

    @cached_property
    def panels(self) -> Panels:
        kernel = self.cells.as_read
        return Panels(kernel, self.choice.blocks * kernel.block)

    @property
    def tiles(self) -> int:
        return -(-self.cells.positions(self.cells.kernel.dst.batch) // self.choice.pixels)

    @property
    def chunk_tiles(self) -> int:
        return -(-self.tiles // self.choice.chunks)

    @property
    def band_length(self) -> int:
        return self.chunk_tiles * self.choice.pixels + self.cells.reach

    @property
    def band_bytes(self) -> int:
        return self.cells.count * self.cells.phases * self.band_length * ROW_BYTES

    @cached_property
    def products(self) -> int:
        """How many cells deep each sum is."""
        return self.panels.span * self.cells.as_read.window.taps

    @property
    def panel_bytes(self) -> int:
        return self.products * self.panels.width * ROW_BYTES


class PackedGemm(CpuAlgorithm[Conv, GemmChoice]):
    operator = Conv
    choice_type = GemmChoice

    def multiplier(self, kernel: Kernel[Conv]) -> MatrixUnit:
        unit = matrix_unit_for(kernel, self.machine)
        assert unit
        return unit

    def choices(self, kernel: Kernel[Conv]) -> Iterator[Ranked[GemmChoice]]:
        if kernel.is_only_bit_serial or kernel.is_depthwise:
            return
        if not (unit := matrix_unit_for(kernel, self.machine)):
            return
        cells = Cells(kernel, unit.inputs)
        for pixels, blocks in costs.register_tiles(kernel, self.machine, unit):
            for choice in self._divisions(_Plan(cells, GemmChoice(self.name, pixels, blocks))):
                yield self._time(_Plan(cells, choice), unit), choice

    def _divisions(self, whole: _Plan) -> Iterator[GemmChoice]:
        """Bands that the second cache holds, in numbers that keep the threads busy."""
        threads, panels = self.threads, whole.panels.count
        fewest = -(-whole.band_bytes // _BAND_BYTES)
        splits = [n for n in range(1, threads + 1) if threads % n == 0]
        if whole.cells.kernel.is_open:
            # There may be one chunk of rows, however many the usual size has.
            splits = [threads]
        for parts in dict.fromkeys(min(n, panels) for n in splits):
            even = costs.round_up(fewest, -(-threads // parts))
            for chunks in dict.fromkeys(min(even * n, whole.tiles) for n in (1, 2, 4)):
                yield replace(whole.choice, chunks=chunks, parts=parts)

    def _time(self, plan: _Plan, unit: MatrixUnit) -> float:
        kernel, choice = plan.cells.kernel, plan.choice
        step = costs.step_time(kernel, unit, choice.pixels, choice.blocks)
        sums = choice.pixels * plan.panels.width // unit.lanes
        tile = plan.products * unit.steps * step + costs.MATRIX_SUM * sums + costs.TILE
        panel = plan.chunk_tiles * tile
        if panel_packing(plan.cells.as_read, choice.blocks, unit):
            panel += costs.UNPACKED_VECTOR * plan.panel_bytes / ROW_BYTES
        packing = costs.PACKED_CELL * plan.band_bytes / ROW_BYTES
        task = costs.MATRIX_TASK + packing + panel * -(-plan.panels.count // choice.parts)
        time = task * costs.round_up(choice.chunks * choice.parts, self.threads)
        shared = kernel.weight_bytes * choice.chunks + kernel.op.source_bytes(kernel) * choice.parts
        time = costs.overlapped(time + costs.SHARED_BYTE * shared, kernel.weight_bytes)
        return time * costs.idling(choice.chunks * choice.parts, self.threads)

    def constants(self, kernel: Kernel[Conv], choice: GemmChoice, data: KernelData) -> Constants:
        unit = self.multiplier(kernel)
        cells = Cells(kernel, unit.inputs)
        data = data._replace(weights=list(map(cells.weights_as_read, data.weights)))
        return panel_weights(cells.as_read, choice.blocks, unit, data)

    def emit(self, writer: Writer, kernel: Kernel[Conv], choice: GemmChoice) -> None:
        unit = self.multiplier(kernel)
        plan = _Plan(Cells(kernel, unit.inputs), choice)
        _Emitter(writer, plan, _with_streaming(unit, plan)).emit()


def _with_streaming(unit: MatrixUnit, plan: _Plan) -> MatrixUnit:
    """Where the first cache cannot hold both operands, one is kept from pushing the other out."""
    if plan.band_bytes + plan.panel_bytes <= costs.FIRST_CACHE_BYTES:
        return unit
    # A window's taps read each cell again at once.
    if plan.panel_bytes < costs.FIRST_CACHE_BYTES and plan.chunk_tiles > 1:
        return unit if plan.cells.reach else replace(unit, streamed="activations")
    return replace(unit, streamed="weights")


class _Waiting(NamedTuple):
    """The tile whose sums wait for their epilogue: its first position, and its outputs' range."""

    panel: V.Register
    start: V.Register
    first_output: V.Register
    end: V.Register


class _Emitter:
    """The vectors finish each tile's sums while the matrix unit works on the next tile."""

    def __init__(self, writer: Writer, plan: _Plan, unit: MatrixUnit) -> None:
        self._writer, self._plan, self._unit = writer, plan, unit
        self._cells, self._choice, self._kernel = plan.cells, plan.choice, plan.cells.kernel
        self._images = self._kernel.dst.batch if writer.rows is None else writer.rows
        self._positions = self._cells.positions(self._images)
        self._packing = panel_packing(self._cells.as_read, self._choice.blocks, unit)
        self._panel_size = plan.products * plan.panels.width * unit.inputs

    def emit(self) -> None:
        plan, choice, writer = self._plan, self._choice, self._writer
        tiles, chunks = plan.tiles, choice.chunks
        if writer.rows is not None:
            tiles = (writer.rows + choice.pixels - 1) // choice.pixels
            chunks = V.at_least_one((tiles + plan.chunk_tiles - 1) // plan.chunk_tiles)
        self._unit.declare()
        with V.tasks(chunks * choice.parts, costs.work(self._kernel, self._unit)) as task:
            chunk = T.Bind(task // choice.parts)
            first_panel, last_panel = share(plan.panels.count, task % choice.parts, choice.parts)
            self._task(*share(tiles, chunk, chunks), first_panel, last_panel)
            with T.serial(first_panel * choice.blocks, last_panel * choice.blocks) as block:
                writer.fill_halo(block, chunk, choice.chunks)

    def _task(
        self, first_tile: V.Index, last_tile: V.Index, first_panel: V.Index, last_panel: V.Index
    ) -> None:
        plan, unit, pixels = self._plan, self._unit, self._choice.pixels
        band = tile_memory(plan.band_bytes // ROW_BYTES * unit.inputs, unit.element)
        sums = tile_memory(pixels * plan.panels.width, unit.accumulator)
        # A tile's rows do not mix, so those past the last position may hold anything.
        first = T.Bind(self._start_of(first_tile))
        count = T.Bind(tirx.min(last_tile * pixels, self._positions) - first + self._cells.reach)
        self._cells.pack(band, plan.band_length, first, count, self._read)
        waiting = _Waiting(*(V.Register(T.int32(0)) for _ in _Waiting._fields))
        groups = pixels // _TOGETHER

        def runs(panel: V.Index, tile: V.Index, start: V.Index) -> Iterator[Run]:
            span = plan.panels.span
            step = -(-groups // span)
            with T.serial(self._writer.hidden(span) if span > 1 else 1) as cell:
                yield from self._cell_runs(panel, tile, start, cell)
                self._finish(sums, waiting, cell * step, (cell + 1) * step)

        with unit.configured(), T.serial(first_panel, last_panel) as panel:
            weights = V.Part(self._writer.constants["weights"], panel * self._panel_size)
            if self._packing:
                weights = unpacked(self._writer, self._packing, "int8", panel)
            with T.serial(last_tile - first_tile) as tile:
                start = T.Bind(self._start_of(first_tile + tile))
                all_runs = runs(panel, tile, start - first)
                vectors = plan.panels.width // unit.lanes
                unit.multiply_into(sums, pixels, vectors, band, weights, all_runs)
                end = tirx.min(start + pixels, self._positions)
                before, after = map(self._cells.outputs_before, (start, end))
                for register, value in zip(waiting, (panel, start, before, after), strict=True):
                    register.set(value)
        self._finish(sums, waiting, 0, groups)

    @property
    def _has_full_tiles(self) -> bool:
        """Then the last is moved back, and the epilogue knows that its pixels are neighbours."""
        if self._writer.rows is not None or self._cells.has_gaps:
            return False
        return bool(self._positions >= self._choice.pixels)

    def _start_of(self, tile: V.Index) -> V.Index:
        start = T.int32(0) + tile * self._choice.pixels
        if self._has_full_tiles:
            return tirx.min(start, self._positions - self._choice.pixels)
        return start

    def _read(self, at: V.Index, count: int) -> Expr:
        if not count:
            return V.splat(0, self._unit.element, PIECE)
        piece = V.load(self._writer.source, at, count)
        if count < PIECE:
            zeros = [V.like(piece, 0)] * (PIECE // count)
            piece = tirx.Shuffle([piece, *zeros], list(range(PIECE)))
        return bfloat.rounded_bits(piece) if self._kernel.src.dtype == "float32" else piece

    def _cell_runs(
        self, panel: V.Index, tile: V.Index, start: V.Index, cell: V.Index
    ) -> Iterator[Run]:
        """The window's taps in one of a panel's cells, for a tile at this `start` in the band."""
        plan, cells, unit = self._plan, self._cells, self._unit
        (height, taps), pixels = cells.as_read.window.size, self._choice.pixels
        source_cell = cell
        if self._kernel.op.groups > 1:
            source_cell += tirx.min(plan.panels.lowest_block(panel), cells.count - plan.panels.span)
        corner = source_cell * cells.phases * plan.band_length + start
        with T.serial(height) as ky, T.serial(taps) as kx:
            product = (cell * height + ky) * taps + kx
            first = corner + cells.tap(ky, kx, plan.band_length)
            self._fetch_ahead(panel, tile * plan.products + product)

            def offsets(step: V.Index) -> Offsets:
                rows = [(first + row) * unit.inputs + step * unit.depth for row in range(pixels)]
                return rows, (product * unit.inputs + step * unit.depth) * plan.panels.width

            yield Run(unit.steps, offsets)

    def _fetch_ahead(self, panel: V.Index, turn: V.Index) -> None:
        """Each product brings its share of the next panel into the second cache."""
        plan, stored = self._plan, self._writer.constants["weights"]
        if plan.panels.count == 1:
            return
        size, line = self._panel_size, _CACHE_LINE * self._unit.inputs // ROW_BYTES
        if self._packing:
            size = self._packing.stored_bytes
        lines = -(-size // (line * plan.products * plan.chunk_tiles))
        ahead = T.Bind((panel + 1) * size + turn * lines * line)
        for i in range(lines):
            V.prefetch(stored, ahead + i * line, level=2)

    def _finish(self, sums: Buffer, waiting: _Waiting, first: V.Index, last: V.Index) -> None:
        """Writes these groups of a tile's outputs, as far as it has any."""
        writer, unit, width = self._writer, self._unit, self._plan.panels.width
        panel, start, first_output, end = (T.Bind(register.get()) for register in waiting)
        groups = tirx.truncdiv(end - first_output + _TOGETHER - 1, _TOGETHER)
        with T.serial(first, tirx.min(last, groups)) as group:
            numbers = [first_output + group * _TOGETHER + i for i in range(_TOGETHER)]
            if not self._has_full_tiles:
                numbers = [T.Bind(tirx.min(number, end - 1)) for number in numbers]
            pixels, positions = zip(*map(self._cells.output, numbers), strict=True)
            starts = [
                V.held(V.load(writer.constants["starts"], panel * width + lane, unit.lanes))
                if self._kernel.is_integer
                else V.splat(0, "float32", unit.lanes)
                for lane in range(0, width, unit.lanes)
            ]
            tile = [unit.row_of(sums, position - start, starts) for position in positions]
            writer.write_tile(tile, pixels, panel * self._choice.blocks)
