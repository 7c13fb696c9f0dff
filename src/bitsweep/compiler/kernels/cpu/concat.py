"""Concatenation along the channels, from blocked tensors to a blocked one, with an epilogue."""

from __future__ import annotations

from itertools import accumulate

from tvm import tirx
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.kernels.cpu.addressing import Pixel, offset
from bitsweep.compiler.kernels.cpu.frame import Frame, RowTask
from bitsweep.compiler.kernels.cpu.isa import InstructionSet
from bitsweep.compiler.kernels.cpu.vectors import load, splat, store, when
from bitsweep.compiler.kernels.layout import Layout, block_size
from bitsweep.compiler.kernels.spec import Choice, Kernel

_Part = tuple[Buffer, Layout, int]
"""A source, and its first channel in the result."""


def emit(frame: Frame, kernel: Kernel, choice: Choice, isa: InstructionSet) -> None:
    starts = [0, *accumulate(source.channels for source in kernel.sources[:-1])]
    parts = list(zip(frame.sources, kernel.sources, starts, strict=True))
    with frame.row_tasks(choice, kernel.dst.count) as task:
        if any(start % block_size() for start in starts):
            _shift_lanes(frame, task, parts)
        else:
            for part in parts:
                _copy_block(frame, task, *part)


def _copy_block(frame: Frame, task: RowTask, source: Buffer, layout: Layout, start: int) -> None:
    block = task.block - start // block_size()
    with when(tirx.all(block >= 0, block < layout.blocks)), task.rows() as (image, y):
        frame.write_row(
            task, image, y, lambda x: load(source, offset(layout, block, Pixel(image, y, x)))
        )


def _shift_lanes(frame: Frame, task: RowTask, parts: list[_Part]) -> None:
    """Each source block that reaches into the result's is stored, shifted, over a wider one.

    They are stored in order, so each overwrites the unused lanes of the one before.
    """
    dtype, pitch, width = parts[0][1].dtype, 3 * block_size(), frame.hidden(task.dst.width)
    row = T.alloc_buffer((task.dst.width * pitch,), dtype)
    with T.serial(width) as x:
        store(row, x * pitch + block_size(), splat(0, dtype))
    with task.rows() as (image, y):
        for source, layout, start in parts:
            straddles = int(start % block_size() > 0)
            with T.serial(1 - straddles, 2) as side:
                block = task.block - start // block_size() + side - 1
                with when(tirx.all(block >= 0, block < layout.blocks)), T.serial(width) as x:
                    value = load(source, offset(layout, block, Pixel(image, y, x)))
                    store(row, x * pitch + side * block_size() + start % block_size(), value)
        frame.write_row(task, image, y, lambda x: load(row, x * pitch + block_size()))
