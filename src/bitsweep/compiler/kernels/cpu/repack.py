"""Kernels that move a tensor between its plain row-major form and a blocked layout."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.kernels.cpu.addressing import Pixel, fill_halo, offset
from bitsweep.compiler.kernels.cpu.frame import to_stored
from bitsweep.compiler.kernels.cpu.vectors import (
    Index,
    argument,
    body,
    cap,
    element_and_lanes,
    held,
    join,
    load,
    prim_func,
    splat,
    store,
    tasks,
)
from bitsweep.compiler.kernels.layout import Layout, block_size


def flat(buffer: Buffer, shape: Sequence[int], dtype: str) -> Buffer:
    return T.decl_buffer((prod(shape),), dtype, data=buffer.data)


def plain_offset(layout: Layout, channel: Index, pixel: Pixel) -> Index:
    plane = pixel.image * layout.channels + channel
    return (plane * layout.height + pixel.y) * layout.width + pixel.x


def as_type(value: Expr, dtype: str) -> Expr:
    """Between a signed integer and the same value raised by half its range."""
    element, lanes = element_and_lanes(value)
    if element == dtype:
        return value
    unsigned, suffix = "u" + dtype.removeprefix("u"), f"x{lanes}" if lanes > 1 else ""
    half = splat(np.iinfo(unsigned).max // 2 + 1, unsigned, lanes)
    return tirx.reinterpret(dtype + suffix, tirx.reinterpret(unsigned + suffix, value) ^ half)


@cache
def pack(
    shape: tuple[int, ...],
    dtype: str,
    layout: Layout,
    quantization: tuple[float, int] | None,
    rounds: bool,
) -> tirx.PrimFunc:
    """`quantization` is the scale and zero point that turn a float32 source into integers."""

    def convert(value: Expr) -> Expr:
        if quantization is None:
            return as_type(value, layout.dtype)
        scale, zero = quantization
        top = splat(np.iinfo(layout.dtype).max - zero, "float32")
        capped = cap(value / splat(scale, "float32"), top)
        return to_stored(layout.dtype, rounds, capped, splat(zero, "float32"))

    rows = layout.batch * layout.height
    with prim_func() as builder:
        plain = T.arg("plain", T.Buffer(shape, dtype))
        out = argument("out", layout.count, layout.dtype)
        with body():
            source = flat(plain, shape, dtype)
            with tasks(rows * layout.blocks, layout.count) as task:
                row, block = T.Bind(task // layout.blocks), T.Bind(task % layout.blocks)
                image, y = T.Bind(row // layout.height), T.Bind(row % layout.height)
                if layout.block < block_size() <= layout.width:
                    # Few channels: interleave a run of pixels from each.
                    with T.serial(-(-layout.width // block_size())) as run:
                        pixel = Pixel(
                            image,
                            y,
                            T.Bind(tirx.min(run * block_size(), layout.width - block_size())),
                        )
                        planes = [
                            held(convert(load(source, plain_offset(layout, channel, pixel))))
                            for channel in range(layout.block)
                        ]
                        order = [
                            c * block_size() + x
                            for x in range(block_size())
                            for c in range(layout.block)
                        ]
                        store(
                            out, offset(layout, 0, pixel), tirx.Shuffle(planes, order), len(order)
                        )
                else:
                    with T.serial(layout.width) as x:
                        pixel = Pixel(image, y, x)
                        value = held(convert(_gather(source, layout, block, pixel)))
                        if layout.block < block_size():
                            value = tirx.Shuffle([value], list(range(layout.block)))
                        store(out, offset(layout, block, pixel), value, layout.block)
                fill_halo(out, layout, block, row, rows)
    return builder.get()


def _gather(source: Buffer, layout: Layout, block: Index, pixel: Pixel) -> Expr:
    """One block of channels. Lanes past the last channel repeat it."""
    channels = [block * block_size() + lane for lane in range(block_size())]
    if layout.channels % block_size():
        channels = [tirx.min(channel, layout.channels - 1) for channel in channels]
    elif layout.height == layout.width == 1:
        return load(source, plain_offset(layout, channels[0], pixel))
    return join([source[plain_offset(layout, channel, pixel)] for channel in channels])


@cache
def unpack(shape: tuple[int, ...], dtype: str, layout: Layout) -> tirx.PrimFunc:
    with prim_func() as builder:
        source = argument("source", layout.count, layout.dtype)
        plain = T.arg("plain", T.Buffer(shape, dtype))
        with body():
            out = flat(plain, shape, dtype)
            with tasks(layout.batch * layout.blocks * layout.height, layout.count) as task:
                plane, y = T.Bind(task // layout.height), T.Bind(task % layout.height)
                image, block = T.Bind(plane // layout.blocks), T.Bind(plane % layout.blocks)
                lanes = tirx.min(block_size(), layout.channels - block * block_size())
                with T.serial(lanes) as lane, T.serial(layout.width) as x:
                    pixel = Pixel(image, y, x)
                    value = as_type(source[offset(layout, block, pixel) + lane], dtype)
                    store(out, plain_offset(layout, block * block_size() + lane, pixel), value, 1)
    return builder.get()
