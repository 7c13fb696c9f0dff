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
)
from bitsweep.compiler.backends.cpu.epilogue import to_stored
from bitsweep.compiler.backends.cpu.planes import (
    SQUARE,
    has_squares,
    squares,
    transposed,
    write_planes,
)
from bitsweep.compiler.backends.interface import Quantizing
from bitsweep.compiler.ir.layout import Layout

_Write = Callable[[V.Index, Expr], None]


@contextmanager
def _tensors(
    shape: tuple[int, ...], dtype: str, layout: Layout, is_packing: bool
) -> Iterator[tuple[Buffer, Buffer]]:
    """The plain and the blocked one, flat. Of an open batch, those of each image in turn."""
    open_sizes = [tirx.Var("images", "int64")] if shape[0] < 0 else []
    types = [
        ("plain", T.Buffer((*open_sizes, *shape[len(open_sizes) :]), dtype)),
        ("blocked", T.Buffer((*open_sizes, layout.count), layout.dtype)),
    ]
    order = slice(None, None, 1 if is_packing else -1)
    declared = [T.arg(*argument) for argument in types[order]][order]
    with V.body():
        plain, blocked = (flat(buffer, buffer.shape, buffer.dtype) for buffer in declared)
        if not open_sizes:
            yield plain, blocked
            return
        # Parallel loops cannot nest, so the threads share either the images or each one.
        loop = T.parallel if layout.count < V.WORTH_THREADS else T.serial
        with loop(tirx.Cast("int32", open_sizes[0])) as image:
            yield V.Part(plain, image * shape[1]), V.Part(blocked, image * layout.count)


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
        return convert(V.load(source, at, SQUARE))

    layout = _with_long_rows(layout)
    rows = layout.batch * layout.height
    with (
        V.prim_func() as builder,
        _tensors(shape, dtype, layout, is_packing=True) as (source, out),
        V.tasks(rows * layout.blocks, layout.count) as task,
    ):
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
        elif has_squares(layout):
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


def _pack_squares(
    out: Buffer, layout: Layout, block: V.Index, row: Pixel, read: Callable[[V.Index], Expr]
) -> None:
    """Lanes past the last channel repeat it."""
    with squares(layout) as (lane, x):
        pixel, first = Pixel(row.image, row.y, x), block * layout.block + lane
        channels = (tirx.min(first + i, layout.channels - 1) for i in range(SQUARE))
        square = transposed([read(plain_offset(layout, channel, pixel)) for channel in channels])
        for i, value in enumerate(square):
            V.store(out, offset(layout, block, pixel) + i * layout.block + lane, value)


def _unpack_squares(
    source: Buffer, layout: Layout, block: V.Index, row: Pixel, write: _Write
) -> None:
    def read(x: V.Index, lane: V.Index) -> Expr:
        return V.load(source, offset(layout, block, Pixel(row.image, row.y, x)) + lane, SQUARE)

    write_planes(layout, block, row, read, write)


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
    is_short = layout.width < 2 * SQUARE and not layout.has_halo
    return replace(layout, height=1, width=layout.height * layout.width) if is_short else layout


@cache
def unpack(shape: tuple[int, ...], dtype: str, layout: Layout) -> tirx.PrimFunc:
    layout = _with_long_rows(layout)
    copy = _unpack_squares if has_squares(layout) else _unpack_scalars
    if layout.height == layout.width == 1:
        copy = _unpack_row
    with (
        V.prim_func() as builder,
        _tensors(shape, dtype, layout, is_packing=False) as (out, source),
    ):

        def write(at: V.Index, value: Expr) -> None:
            V.store(out, at, as_type(value, dtype))

        with V.tasks(layout.batch * layout.height * layout.blocks, layout.count) as task:
            row, block = T.Bind(task // layout.blocks), T.Bind(task % layout.blocks)
            image, y = T.Bind(row // layout.height), T.Bind(row % layout.height)
            copy(source, layout, block, Pixel(image, y, 0), write)
    return builder.get()
