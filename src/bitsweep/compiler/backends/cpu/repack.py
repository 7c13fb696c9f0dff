"""Kernels that move a tensor between its plain row-major form and a blocked layout."""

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
    offset,
    plain_offset,
)
from bitsweep.compiler.backends.cpu.writer import to_stored
from bitsweep.compiler.backends.interface import Quantizing
from bitsweep.compiler.ir.layout import Layout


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
        top = V.splat(np.iinfo(layout.dtype).max - zero, "float32", lanes)
        capped = V.cap(value / V.splat(scale, "float32", lanes), top)
        return to_stored(layout.dtype, rounds, capped, V.splat(zero, "float32", lanes))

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


@cache
def unpack(shape: tuple[int, ...], dtype: str, layout: Layout) -> tirx.PrimFunc:
    with V.prim_func() as builder:
        source = V.argument("source", layout.count, layout.dtype)
        plain = T.arg("plain", T.Buffer(shape, dtype))
        with V.body():
            out = flat(plain, shape, dtype)
            with V.tasks(layout.batch * layout.blocks * layout.height, layout.count) as task:
                plane, y = T.Bind(task // layout.height), T.Bind(task % layout.height)
                image, block = T.Bind(plane // layout.blocks), T.Bind(plane % layout.blocks)
                lanes = tirx.min(layout.block, layout.channels - block * layout.block)
                with T.serial(lanes) as lane, T.serial(layout.width) as x:
                    pixel = Pixel(image, y, x)
                    value = as_type(source[offset(layout, block, pixel) + lane], dtype)
                    V.store(out, plain_offset(layout, block * layout.block + lane, pixel), value)
    return builder.get()
