"""Direct convolution and dense layers, for any shape, stride, dilation and grouping."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from tvm import te, tirx
from tvm.ir import Expr
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, corner_of, offset, share
from bitsweep.compiler.backends.algorithm import Constants, KernelData, Ranked, WeightReader
from bitsweep.compiler.backends.cpu import costs
from bitsweep.compiler.backends.cpu.algorithm import CpuAlgorithm, as_tiled
from bitsweep.compiler.backends.cpu.dequantize import rounded_source, unpacked
from bitsweep.compiler.backends.cpu.microkernels.interface import Microkernel, Offsets, Run
from bitsweep.compiler.backends.cpu.microkernels.table import microkernel_for
from bitsweep.compiler.backends.cpu.ops import gemv
from bitsweep.compiler.backends.cpu.tiles import (
    PixelTiles,
    Tiles,
    is_linear,
    row_chunks,
    tile_count,
    tile_pixels,
)
from bitsweep.compiler.backends.cpu.weight_panels import (
    panel_packing,
    panel_weights,
    window_row_size,
)
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.backends.patterns import CONVOLUTION, DENSE
from bitsweep.compiler.ir.kernel import Choice, Conv, Kernel
from bitsweep.compiler.ir.panels import Panels

_CACHE_LINE = 64


@dataclass(frozen=True)
class DirectChoice(PixelTiles):
    """The output channels are cut into `parts` for the threads. A task takes them panel by panel,
    or tile by tile if `panels_inside`. With `fetches_source`, it prefetches its next input block.
    """

    parts: int = 1
    fetches_source: bool = False
    panels_inside: bool = False

    @property
    def family(self) -> Hashable:
        return self.algorithm, self.fetches_source, self.panels_inside

    def details(self) -> list[str]:
        options = {
            f"{self.parts} parts": self.parts > 1,
            "across rows": self.wraps,
            "source prefetched": self.fetches_source,
            "panels inside": self.panels_inside,
        }
        return Tiles.details(self) + [words for words, applies in options.items() if applies]


class Direct(CpuAlgorithm[Conv, DirectChoice]):
    operator = Conv
    choice_type = DirectChoice
    patterns = CONVOLUTION, DENSE

    def multiplier(self, kernel: Kernel[Conv]) -> Microkernel:
        return microkernel_for(as_tiled(kernel), self.machine)

    def choices(self, kernel: Kernel[Conv]) -> Iterator[Ranked[DirectChoice]]:
        if kernel.is_only_bit_serial or kernel.is_depthwise or kernel.conv.source.rounds_blocks:
            return
        ukernel = self.multiplier(kernel)
        for pixels, blocks in costs.register_tiles(kernel, self.machine, ukernel):
            for wraps in costs.walks(kernel, ukernel, pixels):
                tiling = DirectChoice(self.name, pixels, blocks, wraps=wraps)
                yield from self._divisions(kernel, ukernel, tiling)

    def _divisions(
        self, kernel: Kernel[Conv], ukernel: Microkernel, tiling: DirectChoice
    ) -> Iterator[Ranked[DirectChoice]]:
        """The ways to share one size of tile among the threads."""
        src, dst, conv, threads = kernel.src, kernel.dst, kernel.op, self.threads
        pixels, blocks = tiling.tile
        weight_bytes, source_bytes = kernel.weight_bytes, conv.source_bytes(kernel)
        cache_bytes = costs.CACHE_BYTES_PER_LANE * self.machine.lanes
        cached = max(-(-source_bytes // cache_bytes), 1)
        unpacking = 0.0
        if conv.weights.storage and ukernel.kind != "bf16":
            unpacking = (
                costs.UNPACKED_VECTOR * kernel.weight_count / (ukernel.lanes * ukernel.depth)
            )
        tiles, panels = tile_count(dst, pixels, tiling.wraps), dst.blocks // blocks
        inputs = min(src.channels, max(src.channels // conv.groups, blocks * kernel.block))
        steps = inputs * conv.window.taps / ukernel.depth
        multiplying = steps * costs.step_time(kernel, ukernel, pixels, blocks)
        tile_time = multiplying + tiling.wraps * costs.WRAPPED_PIXEL * pixels + costs.TILE
        by_rows = costs.round_up(cached, threads)
        keeps_weights = panels > 1 and weight_bytes < cache_bytes and not kernel.is_open
        for chunks in {min(n, tiles) for n in (1, cached, by_rows, 2 * by_rows, 4 * by_rows)}:
            # Threads share whichever operand they do not split, and big chunks leave the cache.
            reread = source_bytes * (panels if chunks < cached else 0) / 4
            shared = weight_bytes * chunks + source_bytes * max(threads / chunks, 1)
            time = tiles * panels * tile_time + chunks * unpacking
            time *= costs.imbalance(chunks * panels, threads)
            time = costs.overlapped(time + costs.SHARED_BYTE * (shared + reread), weight_bytes)
            time *= costs.idling(chunks * panels, threads)
            choice = replace(tiling, chunks=chunks)
            yield time, choice
            if chunks > 1 and panels % threads == 0 and threads > 1:
                yield costs.UNLIKELY_GAIN * time, replace(choice, parts=threads)
            if keeps_weights and chunks == min(by_rows, tiles):
                yield costs.NEAR_TIE * time, replace(choice, panels_inside=True)
            if not kernel.is_integer and inputs > 4 * kernel.block and dst.pixels > 1:
                yield costs.LIKELY_GAIN * time, replace(choice, fetches_source=True)

    def constants(self, kernel: Kernel[Conv], choice: DirectChoice, data: KernelData) -> Constants:
        return panel_weights(kernel, choice.blocks, self.multiplier(kernel), data)

    def weight_reader(self, kernel: Kernel[Conv], choice: DirectChoice) -> WeightReader:
        """Of float32 weights."""
        width = choice.blocks * kernel.block

        def weight(constants: Mapping[str, te.Tensor], output: Expr, column: Expr) -> Expr:
            row = output // width * kernel.src.blocks * kernel.src.block + column
            return constants["weights"][row * width + output % width]

        return weight

    def for_one_row(
        self, kernel: Kernel[Conv], choice: DirectChoice
    ) -> tuple[CpuAlgorithm, Choice]:
        packed = gemv.Gemv(gemv.NAME, self.machine, self.threads, self.block)
        if any(packed.choices(kernel)):
            return packed, gemv.GemvChoice(gemv.NAME, choice.blocks)
        return self, DirectChoice(self.name, blocks=choice.blocks)

    def emit(self, writer: Writer, kernel: Kernel[Conv], choice: DirectChoice) -> None:
        _emit(writer, kernel, choice, self.multiplier(kernel))


def _emit(writer: Writer, kernel: Kernel, choice: DirectChoice, ukernel: Microkernel) -> None:
    src, dst, window = kernel.src, kernel.dst, kernel.conv.window
    stored, width = writer.constants["weights"], choice.blocks * kernel.block
    panels, packing = Panels(kernel, width), panel_packing(kernel, choice.blocks, ukernel)
    span, (height, taps) = panels.span, window.size
    row_size = window_row_size(kernel, width, ukernel.depth)
    panel_size = packing.size if packing else span * height * row_size
    stored_size = packing.stored_bytes if packing else panel_size
    tiles, chunks = row_chunks(kernel, choice, writer.rows)
    usual_tiles, _ = row_chunks(kernel, choice, None)
    is_scattered = choice.wraps and not is_linear(kernel)
    line = _CACHE_LINE // np.dtype(str(stored.dtype)).itemsize
    row_lines = -(-stored_size // (span * height * line))
    lines_ahead = -(-row_lines // max(usual_tiles // choice.chunks, 1))
    ukernel.declare()
    source = rounded_source(writer, kernel, choice.chunks, as_bits=ukernel.kind == "bf16")

    def window_runs(
        corners: list[V.Index], start: V.Index, ahead: V.Index, blocks: range, channels: int
    ) -> Iterator[Run]:
        # Without gaps, the inputs under a kernel row are one run.
        gapless = channels == src.block and (window.dilation[1] == 1 or taps == 1)
        runs, run = (1, taps * channels) if gapless else (taps, channels)
        steps: V.Index = -(-run // ukernel.depth)
        if ukernel.spills_unrolled(is_scattered):
            steps = writer.hidden(steps)
        with T.serial(blocks.start, blocks.stop) as block, T.serial(height) as ky:
            row = block * height + ky
            if panels.count > 1 and not choice.panels_inside:
                for i in range(lines_ahead):
                    V.prefetch(stored, ahead + (row * lines_ahead + i) * line)
            down = block * src.block_stride + ky * window.dilation[0] * src.pitch * src.block
            if choice.fetches_source:
                # The next block is a whole plane away, too far for the hardware to foresee.
                for corner, kx in product(corners, range(min(taps, window.stride[1]))):
                    V.prefetch(source, corner + down + src.block_stride + kx * src.block)
            with T.serial(runs) as kx:

                def offsets(step: V.Index) -> Offsets:
                    right = kx * window.dilation[1] * src.block + step * ukernel.depth
                    at = start + row * row_size + (kx * src.block + step * ukernel.depth) * width
                    return [corner + down + right for corner in corners], at

                yield Run(steps, offsets)

    def compute(panel: V.Index, start: V.Index, pixels: list[Pixel], turn: V.Index) -> None:
        first_block, tail = 0, src.channels % src.block
        if kernel.conv.groups > 1:
            first_block, tail = T.Bind(tirx.min(panels.lowest_block(panel), src.blocks - span)), 0
        corners = [offset(src, first_block, corner_of(window, pixel)) for pixel in pixels]
        if is_scattered:
            corners = [T.Bind(corner) for corner in corners]
        # Each tile fetches its share of the next panel, at an even pace.
        fetched = turn * span * height * lines_ahead * line
        ahead = T.Bind((panel + 1) % panels.count * stored_size + tirx.min(fetched, stored_size))
        starts = [
            V.load(writer.constants["starts"], panel * width + lane, ukernel.lanes)
            if kernel.is_integer
            else V.splat(0, "float32", ukernel.lanes)
            for lane in range(0, width, ukernel.lanes)
        ]
        whole = span - bool(tail)
        parts = (range(whole), src.block), (range(whole, span), tail)
        runs = (
            run
            for blocks, channels in parts
            if blocks
            for run in window_runs(corners, start, ahead, blocks, channels)
        )
        tile = ukernel.multiply([starts] * len(pixels), source, weights, runs)
        writer.write_tile(tile, pixels, panel * choice.blocks)

    per_part = panels.count // choice.parts
    inside = per_part if choice.panels_inside else 1
    groups = per_part // inside
    with V.tasks(choice.parts * chunks * groups, costs.work(kernel, ukernel)) as task:
        chunk = T.Bind(task // groups % chunks)
        first_panel = T.Bind(task // (groups * chunks) * per_part + task % groups)
        first_tile, last_tile = share(tiles, chunk, chunks)
        weights, start = stored, first_panel * panel_size
        if packing:
            weights, start = (
                unpacked(writer, packing, kernel.conv.weights.dtype, first_panel, inside),
                0,
            )
        with T.serial(first_tile, last_tile) as index:
            pixels = tile_pixels(dst, choice, index, writer.rows)
            with T.serial(inside) as panel:
                compute(first_panel + panel, start + panel * panel_size, pixels, index - first_tile)
        with T.serial(inside * choice.blocks) as block:
            writer.fill_halo(first_panel * choice.blocks + block, chunk, choice.chunks)
