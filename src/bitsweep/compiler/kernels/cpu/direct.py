"""Direct convolution and dense layers, for any shape, stride, dilation and grouping."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from bitsweep.compiler.kernels.cpu import bfloat
from bitsweep.compiler.kernels.cpu.addressing import Pixel, offset, share
from bitsweep.compiler.kernels.cpu.arithmetic import direct_arithmetic
from bitsweep.compiler.kernels.cpu.frame import Frame
from bitsweep.compiler.kernels.cpu.isa import InstructionSet
from bitsweep.compiler.kernels.cpu.multiply_add import Arithmetic, Tile
from bitsweep.compiler.kernels.cpu.narrow import rounded_source, unpacked
from bitsweep.compiler.kernels.cpu.tiles import corner_of, is_linear, tile_count, tile_pixels
from bitsweep.compiler.kernels.cpu.vectors import (
    Index,
    Register,
    load,
    prefetch,
    splat,
    tasks,
)
from bitsweep.compiler.kernels.layout import block_size
from bitsweep.compiler.kernels.packing import FLOAT_TYPES, Packing
from bitsweep.compiler.kernels.spec import Choice, Kernel

_CACHE_LINE = 64


@dataclass(frozen=True)
class _Panels:
    """A panel is the weights under `width` output channels. It reads `span` input blocks.

    In a grouped convolution a panel covers the groups that it touches, with zeros between them.
    """

    kernel: Kernel
    width: int

    @property
    def count(self) -> int:
        return self.kernel.dst.blocks * block_size() // self.width

    @property
    def span(self) -> int:
        kernel = self.kernel
        groups = kernel.conv.groups
        inputs, outputs = kernel.src.channels // groups, kernel.dst.channels // groups
        starts = np.arange(self.count) * self.width
        last_group = np.minimum((starts + self.width - 1) // outputs, groups - 1)
        ends = ((last_group + 1) * inputs - 1) // kernel.src.block + 1
        return int((ends - self.lowest_block(np.arange(self.count))).max())

    def lowest_block(self, panel: Index | np.ndarray) -> Index | np.ndarray:
        src, dst, groups = self.kernel.src, self.kernel.dst, self.kernel.conv.groups
        group = panel * self.width // (dst.channels // groups)
        return group * (src.channels // groups) // src.block


def weight_rows(kernel: Kernel, weights: np.ndarray, width: int, depth: int) -> np.ndarray:
    """OIHW to [panel][input block][ky][step][output channel][depth], the order of use.

    The inputs under one kernel row are cut into steps, and zeros complete the last step.
    """
    panels, src, groups = _Panels(kernel, width), kernel.src, kernel.conv.groups
    span, (outputs, inputs, height, taps) = panels.span, weights.shape
    wide = np.zeros((panels.count * width, span * src.block, height, taps), weights.dtype)
    channel = np.arange(outputs)
    first_block = np.minimum(panels.lowest_block(channel // width), src.blocks - span)
    first = channel // (outputs // groups) * inputs - first_block * src.block
    if groups == 1:
        wide[:outputs, :inputs] = weights
    else:
        wide[channel[:, None], first[:, None] + np.arange(inputs)] = weights
    rows = wide.reshape(-1, span, src.block, height, taps).transpose(0, 1, 3, 4, 2)
    rows = rows.reshape(-1, span * height, taps * src.block)
    rows = np.pad(rows, ((0, 0), (0, 0), (0, -taps * src.block % depth)))
    return rows.reshape(panels.count, width, -1, depth).swapaxes(1, 2)


def _row_size(kernel: Kernel, width: int, depth: int) -> int:
    return -(-kernel.conv.window.size[1] * kernel.src.block // depth) * depth * width


def _packing(kernel: Kernel, choice: Choice, math: Arithmetic) -> Packing | None:
    """None if the weights are multiplied as they are stored."""
    conv, width = kernel.conv, choice.blocks * block_size()
    if not conv.storage or math.kind == "bf16":
        return None
    size = _Panels(kernel, width).span * conv.window.size[0] * _row_size(kernel, width, math.depth)
    rows, lanes = size // (width * math.depth), block_size() * math.depth
    return Packing(conv.storage, rows, choice.blocks, lanes, math.depth, conv.window.taps)


def constants(
    kernel: Kernel,
    choice: Choice,
    isa: InstructionSet,
    weights: np.ndarray,
    scales: np.ndarray | None,
) -> dict[str, np.ndarray]:
    math = direct_arithmetic(kernel.conv, isa)
    ordered = weight_rows(kernel, weights, choice.blocks * block_size(), math.depth).ravel()
    if packing := _packing(kernel, choice, math):
        return packing.encode(ordered, weights, scales)
    if math.kind == "bf16":
        ordered = ordered.astype(FLOAT_TYPES["bfloat16"]).view(np.uint16)
    return {"weights": ordered}


def pairs_fit(kernel: Kernel, weights: np.ndarray) -> bool:
    """Whether every neighbouring pair of products with uint8 values sums within int16."""
    pairs = weight_rows(kernel, weights, block_size(), 2).astype(np.int16)
    # A pair of unlike signs is largest with one activation zero, which always fits.
    return bool((abs(pairs[..., 0] + pairs[..., 1]) <= 128).all())


def emit(frame: Frame, kernel: Kernel, choice: Choice, isa: InstructionSet) -> None:
    src, dst, window = kernel.src, kernel.dst, kernel.conv.window
    math = direct_arithmetic(kernel.conv, isa)
    stored, width = frame.constants["weights"], choice.blocks * block_size()
    panels, packing = _Panels(kernel, width), _packing(kernel, choice, math)
    span, (height, taps) = panels.span, window.size
    row_size = _row_size(kernel, width, math.depth)
    panel_size = packing.size if packing else span * height * row_size
    stored_size = packing.stored_bytes if packing else panel_size
    tiles = tile_count(dst, choice.pixels, choice.wraps or frame.rows is not None)
    tiles = frame.rows if isinstance(frame.rows, int) else tiles
    is_scattered = choice.wraps and not is_linear(kernel)
    line = _CACHE_LINE // np.dtype(str(stored.dtype)).itemsize
    row_lines = -(-stored_size // (span * height * line))
    lines_ahead = -(-row_lines // max(tiles // choice.chunks, 1))
    if isa.bfloat_dot and math.kind == "bf16":
        bfloat.define_dot(isa.bfloat_dot, isa.lanes)
    source = rounded_source(frame, kernel, choice, as_bits=math.kind == "bf16")

    def accumulate(
        tile: Tile, corners: list[Index], start: Index, ahead: Index, blocks: range, channels: int
    ) -> None:
        # Without gaps, the inputs under a kernel row are one run.
        gapless = channels == src.block and (window.dilation[1] == 1 or taps == 1)
        runs, run = (1, taps * channels) if gapless else (taps, channels)
        steps: Index = -(-run // math.depth)
        if (is_scattered and math.depth > 1) or math.spread > 1:
            # Unrolled, the steps' loads are all moved to the front, and the tile spills.
            steps = frame.hidden(steps)
        with T.serial(blocks.start, blocks.stop) as block, T.serial(height) as ky:
            row = block * height + ky
            if panels.count > 1 and not choice.panels_inside:
                for i in range(lines_ahead):
                    prefetch(stored, ahead + (row * lines_ahead + i) * line)
            down = block * src.block_stride + ky * window.dilation[0] * src.pitch * src.block
            if choice.fetches_source:
                # The next block is a whole plane away, too far for the hardware to foresee.
                for corner, kx in product(corners, range(min(taps, window.stride[1]))):
                    prefetch(source, corner + down + src.block_stride + kx * src.block)
            with T.serial(runs) as kx, T.serial(steps) as step:
                right = kx * window.dilation[1] * src.block + step * math.depth
                at = start + row * row_size + (kx * src.block + step * math.depth) * width
                math.step(tile, source, [c + down + right for c in corners], weights, at)

    def compute(panel: Index, start: Index, pixels: list[Pixel], turn: Index) -> None:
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
            load(frame.constants["starts"], panel * width + lane, math.lanes)
            if kernel.is_integer
            else splat(0, "float32", math.lanes)
            for lane in range(0, width, math.lanes)
        ]
        split_zero = splat(0, math.accumulator, math.spread * math.lanes)
        initial = [split_zero] * len(starts) if math.total else starts
        tile = [[Register(value) for value in initial] for _ in pixels]
        math.interleave(tile)
        whole = span - bool(tail)
        if whole:
            accumulate(tile, corners, start, ahead, range(whole), src.block)
        if tail:
            accumulate(tile, corners, start, ahead, range(whole, span), tail)
        math.interleave(tile)
        if total := math.total:
            tile = [
                [
                    Register(total(sums.get()) + first)
                    for sums, first in zip(row, starts, strict=True)
                ]
                for row in tile
            ]
        frame.write_tile(tile, pixels, panel * choice.blocks)

    per_part = panels.count // choice.parts
    inside = per_part if choice.panels_inside else 1
    groups = per_part // inside
    with tasks(choice.parts * choice.chunks * groups, kernel.multiply_adds // math.lanes) as task:
        chunk = T.Bind(task // groups % choice.chunks)
        first_panel = T.Bind(task // (groups * choice.chunks) * per_part + task % groups)
        first_tile, last_tile = share(tiles, chunk, choice.chunks)
        if frame.rows is not None:
            first_tile, last_tile = 0, (frame.rows + choice.pixels - 1) // choice.pixels
        weights, start = stored, first_panel * panel_size
        if packing:
            weights, start = unpacked(frame, packing, kernel.conv.weights, first_panel, inside), 0
        with T.serial(first_tile, last_tile) as index:
            pixels = tile_pixels(dst, choice, index, frame.rows)
            with T.serial(inside) as panel:
                compute(first_panel + panel, start + panel * panel_size, pixels, index - first_tile)
        with T.serial(inside * choice.blocks) as block:
            frame.fill_halo(first_panel * choice.blocks + block, chunk, choice.chunks)
