"""Depthwise convolution: a run of outputs in registers, and each input loaded once for them."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
from tvm.tirx.script import builder as T

from bitsweep.compiler.kernels.cpu.addressing import Pixel, offset, tile_start
from bitsweep.compiler.kernels.cpu.arithmetic import lane_arithmetic
from bitsweep.compiler.kernels.cpu.frame import Frame
from bitsweep.compiler.kernels.cpu.isa import InstructionSet
from bitsweep.compiler.kernels.cpu.narrow import rounded_source
from bitsweep.compiler.kernels.cpu.vectors import Index, Register, held, load, splat, store
from bitsweep.compiler.kernels.layout import block_size
from bitsweep.compiler.kernels.spec import Choice, Kernel

_MOST_HELD_TAPS = 7


def held_taps(kernel: Kernel) -> int:
    """How many weights of a kernel row are in registers at a time."""
    width = kernel.conv.window.size[1]
    return max(n for n in range(1, _MOST_HELD_TAPS + 1) if width % n == 0)


def constants(
    kernel: Kernel, choice: Choice, isa: InstructionSet, weights: np.ndarray, _scales: None
) -> dict[str, np.ndarray]:
    """The weights are [block][tap][lane]."""
    taps = np.pad(weights.reshape(len(weights), -1), ((0, -len(weights) % block_size()), (0, 0)))
    return {"weights": taps.reshape(kernel.dst.blocks, block_size(), -1).swapaxes(1, 2).ravel()}


def emit(frame: Frame, kernel: Kernel, choice: Choice, isa: InstructionSet) -> None:
    src, dst, window = kernel.src, kernel.dst, kernel.conv.window
    math, count, taps = lane_arithmetic(kernel.conv, isa), choice.pixels, held_taps(kernel)
    (height, width), (down, right) = window.size, window.dilation
    source = rounded_source(frame, kernel, choice)
    uses = defaultdict(list)
    for pixel, tap in np.ndindex(count, taps):
        uses[pixel * window.stride[1] + tap * right].append((pixel, tap))

    def accumulate(block: Index, corner: Index, lane: Index) -> list[Register]:
        initial = splat(0, "float32", math.lanes)
        if kernel.is_integer:
            initial = load(frame.constants["starts"], block * block_size() + lane, math.lanes)
        sums = [Register(initial) for _ in range(count)]
        with T.serial(height) as ky, T.serial(width // taps) as run:
            first = ((block * height + ky) * width + run * taps) * block_size() + lane
            weights = [
                held(math.weight(frame.constants["weights"], first + tap * block_size()))
                for tap in range(taps)
            ]
            start = corner + (ky * down * src.pitch + run * taps * right) * block_size() + lane
            for column in sorted(uses):
                value = held(math.activation(source, start + column * block_size()))
                for pixel, tap in uses[column]:
                    math.add_product(sums[pixel], value, weights[tap])
        return sums

    with frame.row_tasks(choice, kernel.multiply_adds // math.lanes) as task:
        row = T.alloc_buffer((dst.width * block_size(),), math.accumulator)
        with task.rows() as (image, y):
            top = y * window.stride[0] - window.padding[0]
            with (
                T.serial(-(-dst.width // count)) as tile,
                T.serial(block_size() // math.lanes) as part,
            ):
                x, lane = tile_start(tile, count, dst.width), part * math.lanes
                left = x * window.stride[1] - window.padding[1]
                corner = T.Bind(offset(src, task.block, Pixel(image, top, left)))
                for pixel, total in enumerate(accumulate(task.block, corner, lane)):
                    store(row, (x + pixel) * block_size() + lane, total.get(), math.lanes)
            frame.write_row(task, image, y, lambda x: load(row, x * block_size()))
