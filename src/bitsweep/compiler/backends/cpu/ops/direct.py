"""Direct convolution and dense layers, for any shape, stride, dilation and grouping."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, corner_of, offset, share
from bitsweep.compiler.backends.cpu import costs
from bitsweep.compiler.backends.cpu.dequantize import rounded_source, unpacked
from bitsweep.compiler.backends.cpu.isa import bfloat
from bitsweep.compiler.backends.cpu.isa.arithmetic import direct_arithmetic
from bitsweep.compiler.backends.cpu.isa.multiply_add import Arithmetic, InstructionSet, Tile
from bitsweep.compiler.backends.cpu.tiles import is_linear, row_chunks, tile_count, tile_pixels
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.backends.interface import Algorithm, Ranked
from bitsweep.compiler.backends.patterns import CONVOLUTION, DENSE
from bitsweep.compiler.ir.kernel import Choice, Conv, Kernel
from bitsweep.compiler.ir.packing import Packing
from bitsweep.compiler.ir.panels import Panels, weight_rows
from bitsweep.formats import FORMATS

_CACHE_LINE = 64


def _row_size(kernel: Kernel, width: int, depth: int) -> int:
    return -(-kernel.conv.window.size[1] * kernel.src.block // depth) * depth * width


def _packing(kernel: Kernel, choice: Choice, math: Arithmetic) -> Packing | None:
    """None if the weights are multiplied as they are stored."""
    conv, width = kernel.conv, choice.blocks * kernel.block
    if not conv.storage or math.kind == "bf16":
        return None
    size = Panels(kernel, width).span * conv.window.size[0] * _row_size(kernel, width, math.depth)
    rows, lanes = size // (width * math.depth), kernel.block * math.depth
    return Packing(
        conv.storage, rows, choice.blocks, lanes, math.depth, kernel.block, conv.window.taps
    )


def constants(
    kernel: Kernel,
    choice: Choice,
    isa: InstructionSet,
    weights: np.ndarray,
    scales: np.ndarray | None,
) -> dict[str, np.ndarray]:
    math = direct_arithmetic(kernel.conv, isa)
    ordered = weight_rows(kernel, weights, choice.blocks * kernel.block, math.depth).ravel()
    if packing := _packing(kernel, choice, math):
        return packing.encode(ordered, weights, scales)
    if math.kind == "bf16":
        ordered = ordered.astype(FORMATS["bfloat16"].weights).view(np.uint16)
    return {"weights": ordered}


def _emit(writer: Writer, kernel: Kernel, choice: Choice, isa: InstructionSet) -> None:
    src, dst, window = kernel.src, kernel.dst, kernel.conv.window
    math = direct_arithmetic(kernel.conv, isa)
    stored, width = writer.constants["weights"], choice.blocks * kernel.block
    panels, packing = Panels(kernel, width), _packing(kernel, choice, math)
    span, (height, taps) = panels.span, window.size
    row_size = _row_size(kernel, width, math.depth)
    panel_size = packing.size if packing else span * height * row_size
    stored_size = packing.stored_bytes if packing else panel_size
    tiles, chunks = row_chunks(kernel, choice, writer.rows)
    usual_tiles, _ = row_chunks(kernel, choice, None)
    is_scattered = choice.wraps and not is_linear(kernel)
    line = _CACHE_LINE // np.dtype(str(stored.dtype)).itemsize
    row_lines = -(-stored_size // (span * height * line))
    lines_ahead = -(-row_lines // max(usual_tiles // choice.chunks, 1))
    if isa.bfloat_dot and math.kind == "bf16":
        bfloat.define_dot(isa.bfloat_dot, isa.lanes)
    source = rounded_source(writer, kernel, choice, as_bits=math.kind == "bf16")

    def accumulate(
        tile: Tile,
        corners: list[V.Index],
        start: V.Index,
        ahead: V.Index,
        blocks: range,
        channels: int,
    ) -> None:
        # Without gaps, the inputs under a kernel row are one run.
        gapless = channels == src.block and (window.dilation[1] == 1 or taps == 1)
        runs, run = (1, taps * channels) if gapless else (taps, channels)
        steps: V.Index = -(-run // math.depth)
        if (is_scattered and math.depth > 1) or math.spread > 1:
            # Unrolled, the steps' loads are all moved to the front, and the tile spills.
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
            with T.serial(runs) as kx, T.serial(steps) as step:
                right = kx * window.dilation[1] * src.block + step * math.depth
                at = start + row * row_size + (kx * src.block + step * math.depth) * width
                math.step(tile, source, [c + down + right for c in corners], weights, at)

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
            V.load(writer.constants["starts"], panel * width + lane, math.lanes)
            if kernel.is_integer
            else V.splat(0, "float32", math.lanes)
            for lane in range(0, width, math.lanes)
        ]
        split_zero = V.splat(0, math.accumulator, math.spread * math.lanes)
        initial = [split_zero] * len(starts) if math.total else starts
        tile = [[V.Register(value) for value in initial] for _ in pixels]
        math.interleave(tile)
        whole = span - bool(tail)
        if whole:
            accumulate(tile, corners, start, ahead, range(whole), src.block)
        if tail:
            accumulate(tile, corners, start, ahead, range(whole, span), tail)
        math.interleave(tile)
        if total := math.total:
            pairs = (zip(row, starts, strict=True) for row in tile)
            tile = [[V.Register(total(sums.get()) + first) for sums, first in row] for row in pairs]
        writer.write_tile(tile, pixels, panel * choice.blocks)

    per_part = panels.count // choice.parts
    inside = per_part if choice.panels_inside else 1
    groups = per_part // inside
    with V.tasks(choice.parts * chunks * groups, costs.work(kernel, math)) as task:
        chunk = T.Bind(task // groups % chunks)
        first_panel = T.Bind(task // (groups * chunks) * per_part + task % groups)
        first_tile, last_tile = share(tiles, chunk, chunks)
        weights, start = stored, first_panel * panel_size
        if packing:
            weights, start = unpacked(writer, packing, kernel.conv.weights, first_panel, inside), 0
        with T.serial(first_tile, last_tile) as index:
            pixels = tile_pixels(dst, choice, index, writer.rows)
            with T.serial(inside) as panel:
                compute(first_panel + panel, start + panel * panel_size, pixels, index - first_tile)
        with T.serial(inside * choice.blocks) as block:
            writer.fill_halo(first_panel * choice.blocks + block, chunk, choice.chunks)


def _choices(kernel: Kernel, isa: InstructionSet, threads: int) -> Iterator[Ranked]:
    if not isinstance(kernel.op, Conv) or kernel.is_only_bit_serial or kernel.is_depthwise:
        return
    if kernel.conv.rounds_blocks:
        return
    src, dst, conv = kernel.src, kernel.dst, kernel.conv
    math = direct_arithmetic(conv, isa)
    weight_bytes, source_bytes = kernel.weight_bytes, conv.source_bytes(kernel)
    unpacks = conv.storage and math.kind != "bf16"
    unpacking = (
        costs.UNPACKED_VECTOR * kernel.weight_count / (math.lanes * math.depth) if unpacks else 0
    )
    cached = max(-(-source_bytes // (costs.CACHE_BYTES_PER_LANE * isa.lanes)), 1)
    for pixels, blocks in costs.register_tiles(kernel, isa, math):
        for wraps in costs.walks(kernel, pixels):
            tiles, panels = tile_count(dst, pixels, wraps), dst.blocks // blocks
            inputs = min(src.channels, max(src.channels // conv.groups, blocks * kernel.block))
            steps = inputs * conv.window.taps / math.depth
            multiplying = steps * costs.step_time(kernel, math, pixels, blocks)
            each = multiplying + wraps * costs.WRAPPED_PIXEL * pixels + costs.TILE
            by_rows = costs.round_up(cached, threads)
            for chunks in {min(n, tiles) for n in (1, cached, by_rows, 2 * by_rows, 4 * by_rows)}:
                # Threads share whichever operand they do not split, and big chunks leave the cache.
                reread = source_bytes * (panels if chunks < cached else 0) / 4
                shared = weight_bytes * chunks + source_bytes * max(threads / chunks, 1)
                time = (tiles * panels * each + chunks * unpacking) * costs.imbalance(
                    chunks * panels, threads
                )
                time = costs.overlapped(time + costs.SHARED_BYTE * (shared + reread), weight_bytes)
                choice = Choice("direct", pixels, blocks, chunks, wraps)
                yield time, choice
                if chunks > 1 and panels % threads == 0 and threads > 1:
                    yield costs.UNLIKELY_GAIN * time, replace(choice, parts=threads)
                is_cached = weight_bytes < costs.CACHE_BYTES_PER_LANE * isa.lanes
                if (
                    panels > 1
                    and is_cached
                    and not kernel.is_open
                    and chunks == min(by_rows, tiles)
                ):
                    yield costs.NEAR_TIE * time, replace(choice, panels_inside=True)
                if not kernel.is_integer and inputs > 4 * kernel.block and dst.pixels > 1:
                    yield costs.LIKELY_GAIN * time, replace(choice, fetches_source=True)


def _weight(kernel: Kernel, choice: Choice, _isa: InstructionSet, *at: Any) -> Expr:
    """Of float32 weights."""
    (stored, output, column), width = at, choice.blocks * kernel.block
    row = output // width * kernel.src.blocks * kernel.src.block + column
    return stored["weights"][row * width + output % width]


def _arithmetic(kernel: Kernel, isa: InstructionSet) -> Arithmetic:
    return direct_arithmetic(kernel.conv, isa)


ALGORITHM = Algorithm(_choices, _emit, (CONVOLUTION, DENSE), constants, _arithmetic, weight=_weight)
