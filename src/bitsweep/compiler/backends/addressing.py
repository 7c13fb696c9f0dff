"""Offsets into blocked activations, and the upkeep of their halo."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.ir.kernel import Window
from bitsweep.compiler.ir.layout import Layout


@dataclass(frozen=True, eq=False)
class Pixel:
    """A position; y and x are negative in the halo. `flat` is y * width + x, where known."""

    image: V.Index
    y: V.Index
    x: V.Index
    flat: V.Index | None = None


def offset(layout: Layout, block: V.Index, pixel: Pixel) -> V.Index:
    within = pixel.flat
    if within is None or layout.has_halo:
        within = (pixel.y + layout.halo[0]) * layout.pitch + pixel.x + layout.halo[1]
    return (pixel.image * layout.blocks + block) * layout.block_stride + within * layout.block


def load_block(buffer: Buffer, layout: Layout, block: V.Index, pixel: Pixel) -> Expr:
    return V.load(buffer, offset(layout, block, pixel), layout.block)


def nth_pixel(index: V.Index, batch: int, height: int, width: int) -> Pixel:
    """Count through the rows of all images, without divisions that the shape makes needless."""
    plane = height * width
    if plane == 1:
        return Pixel(index, 0, 0, 0)
    image, flat = (0, index) if batch == 1 else (index // plane, index % plane)
    return Pixel(image, flat // width, flat % width, flat)


def tile_start(tile: V.Index, size: int, total: int) -> V.Index:
    """A tile that would overhang is moved back, and computes a few places again."""
    return T.Bind(tirx.min(tile * size, total - size)) if total % size else tile * size


def share(total: V.Index, part: V.Index, parts: V.Index) -> tuple[V.Index, V.Index]:
    """The range that one of `parts` near-equal parts takes."""
    if isinstance(total, int) and isinstance(parts, int) and total % parts == 0:
        return part * (total // parts), (part + 1) * (total // parts)
    start, stop = (T.Cast("int64", index) * total // parts for index in (part, part + 1))
    return T.Bind(T.Cast("int32", start)), T.Bind(T.Cast("int32", stop))


def fill_halo(
    out: Buffer,
    layout: Layout,
    block: V.Index,
    part: V.Index,
    parts: int,
    hidden_zero: V.Index = 0,
    fill_value: Expr | None = None,
) -> None:
    """Write one part of a block's halo. Relax reuses storage, so every call must do this.

    `fill_value` stands for the layout's own, where that is not to be part of the code.
    """
    if not layout.has_halo:
        return
    top, left, _, right = layout.halo
    value = V.splat(layout.fill, layout.dtype, layout.block)
    if fill_value is not None:
        value = V.held(tirx.Broadcast(V.cast(layout.dtype, fill_value), layout.block))
    first_row, last_row = share(layout.batch * layout.rows, part, parts)
    with T.serial(first_row, last_row + hidden_zero) as row:
        y = T.Bind(row % layout.rows - top)
        start = T.Bind(offset(layout, block, Pixel(row // layout.rows, y, -left)))

        def fill(first: int, count: V.Index) -> None:
            with T.serial(count) as x:
                V.store(out, start + (first + x) * layout.block, value)

        with T.If(tirx.any(y < 0, y >= layout.height)):
            with T.Then():
                fill(0, layout.pitch + hidden_zero)
            with T.Else():
                fill(0, left)
                fill(left + layout.width, right)


def flat(buffer: Buffer, shape: Sequence[int], dtype: str) -> Buffer:
    return T.decl_buffer((prod(shape),), dtype, data=buffer.data)


def plain_offset(layout: Layout, channel: V.Index, pixel: Pixel) -> V.Index:
    plane = pixel.image * layout.channels + channel
    return (plane * layout.height + pixel.y) * layout.width + pixel.x


def as_type(value: Expr, dtype: str) -> Expr:
    """Between a signed integer and the same value raised by half its range."""
    element, lanes = V.element_and_lanes(value)
    if element == dtype:
        return value
    unsigned = "u" + dtype.removeprefix("u")
    half = V.splat(np.iinfo(unsigned).max // 2 + 1, unsigned, lanes)
    return V.reinterpret(dtype, V.reinterpret(unsigned, value) ^ half)


def corner_of(window: Window, pixel: Pixel) -> Pixel:
    """The source pixel under the window's first tap."""
    if window == Window():
        return pixel
    y = pixel.y * window.stride[0] - window.padding[0]
    return Pixel(pixel.image, y, pixel.x * window.stride[1] - window.padding[1])
