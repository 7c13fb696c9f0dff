"""Kernels that move a tensor between its plain row-major form and a blocked layout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import (
    Pixel,
    as_type,
    fill_halo,
    flat,
    load_block,
    offset,
    plain_offset,
    tile_start,
)
from bitsweep.compiler.backends.cpu.writer import to_stored
from bitsweep.compiler.backends.interface import Quantizing
from bitsweep.compiler.ir.layout import Layout

_SQUARE = 8
"""So many channels of so many pixels are transposed in registers."""
_Write = Callable[[V.Index, Expr], None]


@cache
def pack(
    shape: tuple[int, ...],
    dtype: str,
    layout: Layout,
    quantization: Quantizing,
    rounds: bool,
    lanes: int,
) -> tirx.PrimFunc:

    def convert(value: Expr) -> Expr:
        if quantization is None:
            return as_type(value, layout.dtype)
        scale, zero = quantization
        top = V.like(value, np.iinfo(layout.dtype).max - zero)
        capped = V.cap(value / V.like(value, scale), top)
        return to_stored(layout.dtype, rounds, capped, V.like(value, zero))

    def run_of(at: V.Index) -> Expr:
        return convert(V.load(source, at, _SQUARE))

    layout = _with_long_rows(layout)
    rows = layout.batch * layout.height
    with V.prim_func() as builder:
        plain = T.arg("plain", T.Buffer(shape, dtype))
        out = V.argument("out", layout.count, layout.dtype)
        with V.body():
            source = flat(plain, shape, dtype)
            with V.tasks(rows * layout.blocks, layout.count) as task:
                row, block = T.Bind(task // layout.blocks), T.Bind(task % layout.blocks)
                image, y = T.Bind(row // layout.height), T.Bind(row % layout.height)
                if layout.block < lanes <= layout.width:
                    # Few channels: interleave a run of pixels from each.
                    with T.serial(-(-layout.width // lanes)) as run:
                        first = T.Bind(tirx.min(run * lanes, layout.width - lanes))
                        pixel = Pixel(image, y, first)
                        starts = (plain_offset(layout, c, pixel) for c in range(layout.block))
                        planes = [V.held(convert(V.load(source, at, lanes))) for at in starts]
                        order = [c * lanes + x for x in range(lanes) for c in range(layout.block)]
                        V.store(out, offset(layout, 0, pixel), tirx.Shuffle(planes, order))
                elif _has_squares(layout):
                    _pack_squares(out, layout, block, Pixel(image, y, 0), run_of)
                else:
                    with T.serial(layout.width) as x:
                        pixel = Pixel(image, y, x)
                        value = V.held(convert(_gather(source, layout, block, pixel, lanes)))
                        if layout.block < lanes:
                            value = tirx.Shuffle([value], list(range(layout.block)))
                        V.store(out, offset(layout, block, pixel), value)
                fill_halo(out, layout, block, row, rows)
    return builder.get()


def _gather(source: Buffer, layout: Layout, block: V.Index, pixel: Pixel, lanes: int) -> Expr:
    """One block of channels. Lanes past the last channel repeat it."""
    channels = [block * lanes + lane for lane in range(lanes)]
    if layout.channels % lanes:
        channels = [tirx.min(channel, layout.channels - 1) for channel in channels]
    elif layout.height == layout.width == 1:
        return V.load(source, plain_offset(layout, channels[0], pixel), lanes)
    return V.join([source[plain_offset(layout, channel, pixel)] for channel in channels])


def _transposed(rows: list[Expr]) -> list[Expr]:
    """A square of vectors. Each round swaps one bit of the row's number with one of the lane's."""
    size = len(rows)
    rows = list(map(V.held, rows))
    for bit in (2**power for power in range(size.bit_length() - 1)):
        for first in (row for row in range(size) if not row & bit):
            pair = [rows[first], rows[first + bit]]
            low = [lane - bit + size if lane & bit else lane for lane in range(size)]
            rows[first] = V.held(tirx.Shuffle(pair, low))
            rows[first + bit] = V.held(tirx.Shuffle(pair, [lane + bit for lane in low]))
    return rows


@contextmanager
def _squares(layout: Layout) -> Iterator[tuple[V.Index, V.Index]]:
    """Loops over a row of a block, and gives the first lane and the first x of each square."""
    with T.serial(layout.block // _SQUARE) as part, T.serial(-(-layout.width // _SQUARE)) as run:
        yield part * _SQUARE, tile_start(run, _SQUARE, layout.width)


def _pack_squares(
    out: Buffer, layout: Layout, block: V.Index, row: Pixel, read: Callable[[V.Index], Expr]
) -> None:
    """Lanes past the last channel repeat it."""
    with _squares(layout) as (lane, x):
        pixel, first = Pixel(row.image, row.y, x), block * layout.block + lane
        channels = (tirx.min(first + i, layout.channels - 1) for i in range(_SQUARE))
        square = _transposed([read(plain_offset(layout, each, pixel)) for each in channels])
        for i, value in enumerate(square):
            V.store(out, offset(layout, block, pixel) + i * layout.block + lane, value)


def _unpack_squares(
    source: Buffer, layout: Layout, block: V.Index, row: Pixel, write: _Write
) -> None:
    with _squares(layout) as (lane, x):
        pixel, first = Pixel(row.image, row.y, x), T.Bind(block * layout.block + lane)
        with V.when(first < layout.channels):
            start = offset(layout, block, pixel) + lane
            loads = [V.load(source, start + i * layout.block, _SQUARE) for i in range(_SQUARE)]
            for i, value in enumerate(_transposed(loads)):
                with V.when(first + i < layout.channels):
                    write(plain_offset(layout, first + i, pixel), value)


def _unpack_scalars(
    source: Buffer, layout: Layout, block: V.Index, row: Pixel, write: _Write
) -> None:
    lanes = tirx.min(layout.block, layout.channels - block * layout.block)
    with T.serial(lanes) as lane, T.serial(layout.width) as x:
        pixel = Pixel(row.image, row.y, x)
        value = source[offset(layout, block, pixel) + lane]
        write(plain_offset(layout, block * layout.block + lane, pixel), value)


def _unpack_row(source: Buffer, layout: Layout, block: V.Index, row: Pixel, write: _Write) -> None:
    """Of a matrix, whose channels are neighbours in both forms."""
    with T.If(block < layout.channels // layout.block):
        with T.Then():
            value = load_block(source, layout, block, row)
            write(plain_offset(layout, block * layout.block, row), value)
        with T.Else():
            _unpack_scalars(source, layout, block, row, write)


def _with_long_rows(layout: Layout) -> Layout:
    """Without a halo, an image's short rows can be taken as one."""
    is_short = layout.width < 2 * _SQUARE and not layout.has_halo
    return replace(layout, height=1, width=layout.height * layout.width) if is_short else layout


def _has_squares(layout: Layout) -> bool:
    return min(layout.width, layout.block) >= _SQUARE


@cache
def unpack(shape: tuple[int, ...], dtype: str, layout: Layout) -> tirx.PrimFunc:
    layout = _with_long_rows(layout)
    copy = _unpack_squares if _has_squares(layout) else _unpack_scalars
    if layout.height == layout.width == 1:
        copy = _unpack_row
    with V.prim_func() as builder:
        source = V.argument("source", layout.count, layout.dtype)
        plain = T.arg("plain", T.Buffer(shape, dtype))
        with V.body():
            out = flat(plain, shape, dtype)

            def write(at: V.Index, value: Expr) -> None:
                V.store(out, at, as_type(value, dtype))

            with V.tasks(layout.batch * layout.height * layout.blocks, layout.count) as task:
                row, block = T.Bind(task // layout.blocks), T.Bind(task % layout.blocks)
                image, y = T.Bind(row // layout.height), T.Bind(row % layout.height)
                copy(source, layout, block, Pixel(image, y, 0), write)
    return builder.get()
