"""Softmax and layer normalization, over the channels of each pixel."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx.script import builder as T

from bitsweep.compiler.kernels.cpu.addressing import nth_pixel, offset, share
from bitsweep.compiler.kernels.cpu.curves import LOG2_E, Curves
from bitsweep.compiler.kernels.cpu.frame import Frame
from bitsweep.compiler.kernels.cpu.isa import InstructionSet
from bitsweep.compiler.kernels.cpu.vectors import Index, Register, held, load, splat, store, tasks
from bitsweep.compiler.kernels.layout import Layout, block_size
from bitsweep.compiler.kernels.spec import Choice, Kernel, Normalize

_Blocks = Callable[[Index], Expr]
"""One pixel's value in each channel block."""


def across_lanes(total: Register, combine: Callable[..., Expr]) -> Expr:
    """Leaves the reduction over all lanes in every lane."""
    for power in reversed(range(total.lanes.bit_length() - 1)):
        swapped = tirx.Shuffle([total.get()], [lane ^ 2**power for lane in range(total.lanes)])
        total.set(combine(total.get(), swapped))
    return total.get()


@dataclass(frozen=True)
class _Channels:
    layout: Layout

    def reduce(self, values: _Blocks, combine: Callable[..., Expr], neutral: float) -> Expr:
        """Every lane of the result holds the reduction over all channels."""
        whole, tail = divmod(self.layout.channels, block_size())
        total = Register(splat(neutral, "float32"))
        with T.serial(whole) as block:
            total.set(combine(total.get(), values(block)))
        if tail:
            lanes = [lane if lane < tail else block_size() + lane for lane in range(block_size())]
            last = tirx.Shuffle([held(values(whole)), splat(neutral, "float32")], lanes)
            total.set(combine(total.get(), last))
        return across_lanes(total, combine)

    def mean(self, values: _Blocks) -> Expr:
        total = self.reduce(values, operator.add, 0)
        return held(total / splat(self.layout.channels, "float32"))


def _layer_norm(channels: _Channels, read: _Blocks, epsilon: float) -> _Blocks:
    mean = channels.mean(read)

    def square(block: Index) -> Expr:
        centred = held(read(block) - mean)
        return centred * centred

    gain = held(splat(1, "float32") / tirx.sqrt(channels.mean(square) + splat(epsilon, "float32")))
    return lambda block: (read(block) - mean) * gain


def _softmax(channels: _Channels, read: _Blocks) -> _Blocks:
    largest = channels.reduce(read, tirx.Max, -np.inf)
    powers = T.alloc_buffer((channels.layout.blocks * block_size(),), "float32")
    with T.serial(channels.layout.blocks) as block:
        # The cap keeps the unused lanes of the last block finite.
        below = held(read(block) - largest)
        below = tirx.Select(splat(0, "float32") < below, splat(0, "float32"), below)
        store(powers, block * block_size(), Curves().exp2(below * splat(LOG2_E, "float32")))
    total = channels.reduce(lambda block: load(powers, block * block_size()), operator.add, 0)
    gain = held(splat(1, "float32") / total)
    return lambda block: load(powers, block * block_size()) * gain


def emit(frame: Frame, kernel: Kernel, choice: Choice, isa: InstructionSet) -> None:
    src, op, channels = kernel.src, kernel.op, _Channels(kernel.src)
    if not isinstance(op, Normalize):
        raise TypeError(f"{op} is not a normalization")
    with tasks(choice.chunks, src.count) as chunk:
        own = share(src.pixels, chunk, choice.chunks) if frame.rows is None else (0, frame.rows)
        with T.serial(*own) as index:
            pixel = nth_pixel(index, src.batch, src.height, src.width)

            def read(block: Index) -> Expr:
                return load(frame.source, offset(src, block, pixel))

            if op.function == "softmax":
                result = _softmax(channels, read)
            else:
                result = _layer_norm(channels, read, op.epsilon)
            with T.serial(src.blocks) as block:
                frame.writer(block)(result(block), pixel)
        with T.serial(src.blocks) as block:
            frame.fill_halo(block, chunk, choice.chunks)
