"""Softmax, layer norm and RMS norm, over the channels of each pixel."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import add

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, load_block, nth_pixel, share, tile_start
from bitsweep.compiler.backends.algorithm import Ranked
from bitsweep.compiler.backends.cpu.activations import LOG2_E, ActivationFunctions
from bitsweep.compiler.backends.cpu.algorithm import RowAlgorithm, RowChunks
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.backends.operators.normalize import PATTERN, Normalize
from bitsweep.compiler.ir.kernel import AnyOperator, Kernel
from bitsweep.compiler.ir.layout import Layout

Blocks = Callable[[V.Index], Expr]
"""One pixel's value in each channel block."""
_TOGETHER = 4
"""So many pixels share the loads of the epilogue's parameters, and its narrowing to bytes."""


@dataclass(frozen=True)
class Channels:
    layout: Layout

    def reduce(self, values: Blocks, combine: Callable[..., Expr], neutral: float) -> Expr:
        """Every lane of the result holds the reduction over all channels."""
        size = self.layout.block
        whole, tail = divmod(self.layout.channels, size)
        total = V.Register(filler := V.splat(neutral, "float32", size))
        with T.serial(whole) as block:
            total.set(combine(total.get(), values(block)))
        if tail:
            lanes = [lane if lane < tail else size + lane for lane in range(size)]
            total.set(combine(total.get(), tirx.Shuffle([V.held(values(whole)), filler], lanes)))
        return V.across_lanes(total, combine)

    def mean(self, values: Blocks) -> Expr:
        total = self.reduce(values, add, 0)
        return V.held(total / V.splat(self.layout.channels, "float32", self.layout.block))


def _layer_norm(channels: Channels, read: Blocks, op: Normalize) -> Blocks:
    is_centred = op.function == "layer_norm"
    mean = channels.mean(read) if is_centred else V.splat(0, "float32", channels.layout.block)

    def square(block: V.Index) -> Expr:
        centred = V.held(read(block) - mean)
        return centred * centred

    gain = V.held(V.like(mean, 1) / tirx.sqrt(channels.mean(square) + V.like(mean, op.epsilon)))
    return lambda block: (read(block) - mean) * gain


def _softmax(channels: Channels, read: Blocks) -> Blocks:
    largest, lanes = channels.reduce(read, tirx.Max, -np.inf), channels.layout.block
    powers = T.alloc_buffer((channels.layout.blocks * lanes,), "float32")
    with T.serial(channels.layout.blocks) as block:
        # The cap keeps the unused lanes of the last block finite.
        below = V.held(read(block) - largest)
        below = tirx.Select(V.like(below, 0) < below, V.like(below, 0), below)
        V.store(
            powers, block * lanes, ActivationFunctions(lanes).exp2(below * V.like(below, LOG2_E))
        )
    total = channels.reduce(lambda block: V.load(powers, block * lanes, lanes), add, 0)
    gain = V.held(V.like(total, 1) / total)
    return lambda block: V.load(powers, block * lanes, lanes) * gain


class OverChannels(RowAlgorithm[AnyOperator]):
    """One that reduces over all the channels of each pixel."""

    @abstractmethod
    def result(self, channels: Channels, read: Blocks, op: AnyOperator) -> Blocks: ...

    def choices(self, kernel: Kernel[AnyOperator]) -> Iterator[Ranked[RowChunks]]:
        yield 1, RowChunks(self.name, min(self.threads, kernel.dst.pixels))

    def emit(self, writer: Writer, kernel: Kernel[AnyOperator], choice: RowChunks) -> None:
        src, dst = kernel.src, kernel.dst
        together = 1 if kernel.is_open or src.pixels < _TOGETHER * choice.chunks else _TOGETHER
        groups = -(-src.pixels // together)
        chunks = choice.chunks if writer.rows is None else writer.rows

        def result_of(pixel: Pixel) -> Blocks:
            read = partial(load_block, writer.source, src, pixel=pixel)
            return self.result(Channels(src), read, kernel.op)

        with V.tasks(chunks, src.count) as chunk:
            bounds = share(groups, chunk, chunks) if writer.rows is None else (chunk, chunk + 1)
            with T.serial(*bounds) as group:
                first = tile_start(group, together, src.pixels)
                sizes = src.batch, src.height, src.width
                pixels = [nth_pixel(first + i, *sizes) for i in range(together)]
                results = list(map(result_of, pixels))
                with T.serial(writer.hidden(dst.blocks)) as block:
                    tile = [[V.Register(result(block))] for result in results]
                    writer.write_tile(tile, pixels, block)
            with T.serial(dst.blocks) as block:
                writer.fill_halo(block, chunk, choice.chunks)


class Normalization(OverChannels[Normalize]):
    operator = Normalize
    patterns = (PATTERN,)

    def result(self, channels: Channels, read: Blocks, op: Normalize) -> Blocks:
        if op.function == "softmax":
            return _softmax(channels, read)
        return _layer_norm(channels, read, op)
