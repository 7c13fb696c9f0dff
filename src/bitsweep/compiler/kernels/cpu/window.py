"""Pooling, and elementwise steps as a pooling over one pixel."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx.script import builder as T

from bitsweep.compiler.kernels.cpu.addressing import Pixel, offset
from bitsweep.compiler.kernels.cpu.frame import Frame
from bitsweep.compiler.kernels.cpu.isa import InstructionSet
from bitsweep.compiler.kernels.cpu.vectors import Index, Register, cast, held, load, splat
from bitsweep.compiler.kernels.layout import block_size
from bitsweep.compiler.kernels.spec import Choice, Kernel, Pool, Window

_UNROLLED_TAPS = 25


def emit(frame: Frame, kernel: Kernel, choice: Choice, isa: InstructionSet) -> None:
    dst, op = kernel.dst, kernel.op
    if not isinstance(op, Pool):
        raise TypeError(f"{op} is not a pooling")
    if frame.rows is not None:
        with T.serial(frame.rows) as row, T.serial(dst.blocks) as block:
            pixel = Pixel(row, 0, 0, 0)
            frame.writer(block)(load(frame.source, offset(kernel.src, block, pixel)), pixel)
        return
    work = dst.pixels * dst.channels * op.window.taps
    with frame.row_tasks(choice, work) as task, task.rows() as (image, y):

        def pooled(x: Index) -> Expr:
            if op.reduction == "max":
                return _maximum(frame, kernel, task.block, Pixel(image, y, x))
            return _mean(frame, kernel, op, task.block, Pixel(image, y, x))

        frame.write_row(task, image, y, pooled)


def _each_tap(window: Window, visit: Callable[[Index, Index], None]) -> None:
    if window.taps <= _UNROLLED_TAPS:
        for ky, kx in np.ndindex(window.size):
            visit(ky, kx)
    else:
        with T.serial(window.size[0]) as ky, T.serial(window.size[1]) as kx:
            visit(ky, kx)


def _position(window: Window, axis: int, output: Index, tap: Index) -> Index:
    return output * window.stride[axis] + tap * window.dilation[axis] - window.padding[axis]


def _bounded_tap(
    kernel: Kernel, pixel: Pixel, taps: tuple[Index, Index], reads_padding: bool
) -> tuple[Pixel, Expr | None]:
    """The nearest pixel that may be read, and whether it is the tap's own (None: always)."""
    window, checks, place = kernel.op.window, [], []
    for axis, (output, tap) in enumerate(zip((pixel.y, pixel.x), taps, strict=True)):
        before, after = window.padding[axis::2] if reads_padding else (0, 0)
        low, high = -before, kernel.src.shape[2 + axis] + after - 1
        lowest, highest = (tap, tap) if isinstance(tap, int) else (0, window.size[axis] - 1)
        position = _position(window, axis, output, tap)
        if _position(window, axis, 0, lowest) < low:
            checks.append(position >= low)
            position = tirx.max(position, low)
        if _position(window, axis, kernel.dst.shape[2 + axis] - 1, highest) > high:
            checks.append(position <= high)
            position = tirx.min(position, high)
        place.append(position)
    return Pixel(pixel.image, *place), tirx.all(*checks) if checks else None


def _maximum(frame: Frame, kernel: Kernel, block: Index, pixel: Pixel) -> Expr:
    window = kernel.op.window
    if window == Window():
        return load(frame.source, offset(kernel.src, block, pixel))
    lowest = splat(0, kernel.src.dtype) if kernel.is_integer else splat(-np.inf, "float32")
    best = Register(lowest)
    # A float comparison drops NaN, so a sum of the taps watches for it.
    watch = None if kernel.is_integer else Register(splat(0, "float32"))

    def visit(ky: Index, kx: Index) -> None:
        place, inside = _bounded_tap(kernel, pixel, (ky, kx), reads_padding=False)
        value = held(load(frame.source, offset(kernel.src, block, place)))
        # Without dilation the nearest pixel is in the window anyway, and may count twice.
        if inside is not None and window.dilation != (1, 1):
            value = held(tirx.Select(inside, value, lowest))
        best.set(tirx.Max(best.get(), value))
        if watch:
            watch.set(watch.get() + tirx.abs(value))

    _each_tap(window, visit)
    return tirx.Select(tirx.isnan(watch.get()), watch.get(), best.get()) if watch else best.get()


def _mean(frame: Frame, kernel: Kernel, pool: Pool, block: Index, pixel: Pixel) -> Expr:
    dtype = "float32"
    if kernel.is_integer:
        dtype = "int32" if np.iinfo(kernel.src.dtype).max * pool.window.taps < 2**31 else "int64"
    total, count = Register(splat(0, dtype)), Register(T.int32(0))

    def visit(ky: Index, kx: Index) -> None:
        place, inside = _bounded_tap(kernel, pixel, (ky, kx), pool.counts_padding)
        value = cast(dtype, load(frame.source, offset(kernel.src, block, place)))
        total.set(
            total.get() + (value if inside is None else tirx.Select(inside, value, splat(0, dtype)))
        )
        count.set(count.get() + (1 if inside is None else tirx.Cast("int32", inside)))

    _each_tap(pool.window, visit)
    return cast("float32", total.get()) / tirx.Broadcast(
        tirx.Cast("float32", count.get()), block_size()
    )
