"""Convolution of one- and two-bit operands, as population counts of their bit planes.

With weights w = offset + step * u, the sum of x * w is step times that of x * u, plus offset times
that of x. So weights of -1 and +1 take one plane, as weights of 0 and 1 do.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, corner_of, offset, share
from bitsweep.compiler.backends.algorithm import Constants, KernelData, Ranked
from bitsweep.compiler.backends.cpu import costs
from bitsweep.compiler.backends.cpu.algorithm import CpuAlgorithm
from bitsweep.compiler.backends.cpu.microkernels.arithmetic import population_counts
from bitsweep.compiler.backends.cpu.microkernels.interface import Offsets, Run
from bitsweep.compiler.backends.cpu.microkernels.vector import VectorMicrokernel
from bitsweep.compiler.backends.cpu.tiles import PixelTiles, tile_count, tile_pixels
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.ir.kernel import Conv, Kernel
from bitsweep.compiler.ir.layout import Layout
from bitsweep.compiler.ir.packing import own_offsets

_WORD = 32
_EACH_BYTE = 0x0101010101010101
_GATHER_BITS = 0x0102040810204080
"""Multiplying by it moves the lowest bits of eight bytes into the highest byte."""


def _words(src: Layout) -> int:
    return -(-src.channels // _WORD)


def _positions(src: Layout) -> Layout:
    """One element for each stored pixel."""
    return replace(src, channels=1, block=1)


class BitSerial(CpuAlgorithm[Conv, PixelTiles]):
    operator = Conv
    choice_type = PixelTiles

    def multiplier(self, kernel: Kernel[Conv]) -> VectorMicrokernel:
        return population_counts(self.machine)

    def multiply_adds(self, kernel: Kernel[Conv], choice: PixelTiles) -> int:
        return kernel.multiply_adds * kernel.conv.source.bits * kernel.conv.weights.bits

    def choices(self, kernel: Kernel[Conv]) -> Iterator[Ranked[PixelTiles]]:
        if not kernel.conv.source.bits:
            return
        ukernel, src, dst, conv = self.multiplier(kernel), kernel.src, kernel.dst, kernel.conv
        steps = _words(src) * conv.window.taps * conv.source.bits * conv.weights.bits
        splitting = costs.SPLIT_WORD * src.pixels * _words(src) * conv.source.bits
        for pixels, blocks in costs.register_tiles(kernel, self.machine, ukernel):
            for wraps in costs.walks(kernel, ukernel, pixels):
                tiles, panels = tile_count(dst, pixels, wraps), dst.blocks // blocks
                tile_time = steps * costs.step_time(kernel, ukernel, pixels, blocks) + costs.TILE
                tile_time += pixels * (wraps * costs.WRAPPED_PIXEL + conv.window.taps)
                time = costs.overlapped(tiles * panels * tile_time + splitting, kernel.weight_bytes)
                for rank, chunks in enumerate(
                    {min(n, tiles): 0 for n in (self.threads * dst.batch, 1)}
                ):
                    choice = PixelTiles(self.name, pixels, blocks, chunks, wraps)
                    spread = time * costs.imbalance(chunks * panels, self.threads)
                    yield spread * costs.UNLIKELY_GAIN**rank, choice

    def constants(self, kernel: Kernel[Conv], choice: PixelTiles, data: KernelData) -> Constants:
        """The weights are [panel][plane][ky][kx][word][output]."""
        (weights,) = data.weights
        storage, (outputs, inputs) = kernel.conv.weights.stored, weights.shape[:2]
        lowest = own_offsets(weights).ravel() if storage.offset is None else storage.offset
        offsets = np.broadcast_to(lowest, outputs).astype(np.int32)
        codes = ((weights - offsets[:, None, None, None]) // storage.step).astype(np.uint8)
        padding = (0, -outputs % kernel.block), (0, 0), (0, 0), (0, -inputs % _WORD)
        codes = np.pad(codes.transpose(0, 2, 3, 1), padding)
        planes = np.stack([codes >> plane & 1 for plane in range(storage.bits)], axis=1)
        words = np.ascontiguousarray(np.packbits(planes, axis=-1, bitorder="little")).view("<i4")
        panels = words.reshape(kernel.dst.blocks // choice.blocks, choice.blocks * kernel.block, -1)
        return {"weights": panels.swapaxes(1, 2).ravel(), "offsets": np.pad(offsets, padding[0])}

    def emit(self, writer: Writer, kernel: Kernel[Conv], choice: PixelTiles) -> None:
        _emit(writer, kernel, choice, self.multiplier(kernel))


def _split_into_planes(writer: Writer, kernel: Kernel) -> tuple[Buffer, Buffer]:
    """The source as [plane][pixel][word], and each pixel's sum over its channels."""
    src, conv, words = kernel.src, kernel.conv, _words(kernel.src)
    plane_size = src.batch * src.rows * src.pitch
    planes = T.alloc_buffer((conv.source.bits * plane_size * words,), "int32")
    sums = T.alloc_buffer((plane_size,), "int32")
    last_mask = 2 ** ((src.channels - 1) % _WORD + 1) - 1

    def wide(number: int) -> Expr:
        return tirx.const(number, "uint64")

    with V.tasks(src.batch * src.rows, src.count) as row, T.serial(writer.hidden(src.pitch)) as x:
        pixel = Pixel(row // src.rows, row % src.rows - src.halo[0], x - src.halo[1])
        position, total = T.Bind(row * src.pitch + x), V.Register(T.int32(0))
        with T.serial(writer.hidden(words)) as word:
            blocks = 2 * word, tirx.min(2 * word + 1, src.blocks - 1)
            eights = [
                tirx.reinterpret(
                    "uint64", V.load(writer.source, offset(src, block, pixel) + half, 8)
                )
                - wide(conv.source.lowest) * wide(_EACH_BYTE)
                for block in blocks
                for half in (0, 8)
            ]
            mask = tirx.Select(word == words - 1, wide(last_mask), wide(2**_WORD - 1))
            for plane in range(conv.source.bits):
                lowest = (eight >> wide(plane) & wide(_EACH_BYTE) for eight in eights)
                parts = [
                    bits * wide(_GATHER_BITS) >> wide(56) << wide(8 * i)
                    for i, bits in enumerate(lowest)
                ]
                bits = V.held(tirx.Cast("uint32", sum(parts[1:], parts[0]) & mask))
                at = (plane * plane_size + position) * words + word
                V.store(planes, at, tirx.reinterpret("int32", bits))
                total.set(total.get() + tirx.Cast("int32", tirx.popcount(bits)) * 2**plane)
        V.store(sums, position, total.get())
    return planes, sums


def _emit(writer: Writer, kernel: Kernel, choice: PixelTiles, ukernel: VectorMicrokernel) -> None:
    src, dst, conv, window = kernel.src, kernel.dst, kernel.conv, kernel.conv.window
    storage, words = conv.weights.stored, _words(src)
    (height, taps), (down, right) = window.size, window.dilation
    width, panels = choice.blocks * kernel.block, dst.blocks // choice.blocks
    plane_size, weight_plane = src.batch * src.rows * src.pitch, window.taps * words * width
    runs, run = (1, taps * words) if right == 1 else (taps, words)
    weights = writer.constants["weights"]
    planes, sums = _split_into_planes(writer, kernel)

    def window_runs(
        corners: list[V.Index], source_plane: int, first_weight: V.Index
    ) -> Iterator[Run]:
        with T.serial(height) as ky, T.serial(runs) as kx:

            def offsets(step: V.Index) -> Offsets:
                tap = source_plane * plane_size + ky * down * src.pitch + kx * right
                at = first_weight + ((ky * taps + kx) * words + step) * width
                return [(corner + tap) * words + step for corner in corners], at

            yield Run(writer.hidden(run), offsets)

    def window_sum(corner: V.Index) -> Expr:
        total = V.Register(T.int32(0))
        with T.serial(height) as ky, T.serial(taps) as kx:
            total.set(total.get() + sums[corner + ky * down * src.pitch + kx * right])
        return tirx.Broadcast(total.get(), ukernel.lanes)

    def compute(panel: V.Index, pixels: list[Pixel]) -> None:
        corners = [offset(_positions(src), 0, corner_of(window, pixel)) for pixel in pixels]
        lanes = range(0, width, ukernel.lanes)
        tile = [[V.Register(V.splat(0, "int32", ukernel.lanes)) for _ in lanes] for _ in pixels]
        # Horner's rule: the pairs of planes of highest weight first, doubling in between.
        for power in reversed(range(conv.source.bits + storage.bits - 1)):
            for plane in range(storage.bits):
                if 0 <= power - plane < conv.source.bits:
                    first = (panel * storage.bits + plane) * weight_plane
                    ukernel.accumulate(
                        tile, planes, weights, window_runs(corners, power - plane, first)
                    )
            for register in (register for row in tile for register in row):
                register.set(
                    register.get() * V.splat(2 if power else storage.step, "int32", ukernel.lanes)
                )
        for row, corner in zip(tile, corners, strict=True):
            inputs = (
                window_sum(corner) if storage.offset != 0 else V.splat(0, "int32", ukernel.lanes)
            )
            for register, lane in zip(row, lanes, strict=True):
                offsets, starts = (
                    V.load(writer.constants[name], panel * width + lane, ukernel.lanes)
                    for name in ("offsets", "starts")
                )
                register.set(register.get() + offsets * inputs + starts)
        writer.write_tile(tile, pixels, panel * choice.blocks)

    tiles = tile_count(dst, choice.pixels, choice.wraps)
    with V.tasks(choice.chunks * panels, kernel.multiply_adds // (_WORD * 4)) as task:
        chunk, panel = T.Bind(task // panels), T.Bind(task % panels)
        with T.serial(*share(tiles, chunk, choice.chunks)) as index:
            compute(panel, tile_pixels(dst, choice, index))
        with T.serial(choice.blocks) as block:
            writer.fill_halo(panel * choice.blocks + block, chunk, choice.chunks)
