"""Kernels with one thread for each element that they write: pooling, packing and unpacking."""

from dataclasses import replace
from functools import cache
from math import prod

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, as_type, flat, plain_offset
from bitsweep.compiler.backends.cuda.grid import Block, Gpu, each_element
from bitsweep.compiler.backends.cuda.writer import (
    CudaWriter,
    element_at,
    stored_position,
    to_stored,
)
from bitsweep.compiler.backends.interface import Algorithm, Quantizing
from bitsweep.compiler.backends.patterns import POOLING
from bitsweep.compiler.ir.kernel import Choice, Kernel, Pool
from bitsweep.compiler.ir.layout import Layout


def _emit(writer: CudaWriter, kernel: Kernel[Pool], _choice: Choice, gpu: Gpu) -> None:
    pool = kernel.op
    src, window, is_mean = kernel.src, pool.window, pool.reduction == "mean"
    top, left, bottom, right = window.padding if pool.counts_padding else (0, 0, 0, 0)

    def compute(block: Block, thread: Expr, element: Expr) -> None:
        channel, pixel, is_inside = stored_position(kernel.dst, element)
        cell = block.private(2, "float32")
        writer.write_halo(element)
        with V.when(is_inside):
            cell.set(thread, 0, tirx.const(0 if is_mean else -np.inf, "float32"))
            cell.set(thread, 1, tirx.const(0, "float32"))
            with T.serial(window.size[0]) as ky, T.serial(window.size[1]) as kx:
                y, x = (
                    own * window.stride[axis] + tap * window.dilation[axis] - window.padding[axis]
                    for axis, (own, tap) in enumerate([(pixel.y, ky), (pixel.x, kx)])
                )
                with V.when(
                    tirx.all(y >= -top, y < src.height + bottom, x >= -left, x < src.width + right)
                ):
                    at = element_at(src, channel, Pixel(pixel.image, y, x))
                    value = tirx.Cast("float32", writer.source[at])
                    so_far = cell.get(thread, 0)
                    larger = tirx.Select(tirx.any(so_far < value, tirx.isnan(value)), value, so_far)
                    cell.set(thread, 0, so_far + value if is_mean else larger)
                    cell.set(thread, 1, cell.get(thread, 1) + 1)
            total = cell.get(thread, 0) / cell.get(thread, 1) if is_mean else cell.get(thread, 0)
            writer.write(cell, thread, total, channel, pixel)

    each_element(kernel.dst.count, gpu.is_real, compute)


ALGORITHM = Algorithm(
    lambda kernel, *_: [(1, Choice("window"))] * isinstance(kernel.op, Pool), _emit, (POOLING,)
)


@cache
def pack(
    shape: tuple[int, ...], dtype: str, layout: Layout, quantization: Quantizing, on_gpu: bool
) -> tirx.PrimFunc:
    def compute(_block: Block, _thread: Expr, element: Expr) -> None:
        channel, pixel, is_inside = stored_position(layout, element)
        V.store(out, element, tirx.const(layout.fill, layout.dtype))
        with V.when(tirx.all(is_inside, channel < layout.channels, pixel.image < layout.batch)):
            value = source[plain_offset(layout, channel, pixel)]
            if quantization:
                scale, zero = (tirx.const(each, "float32") for each in quantization)
                value = to_stored(layout.dtype, value / scale, zero)
            V.store(out, element, as_type(value, layout.dtype))

    with V.prim_func() as builder:
        plain = T.arg("plain", T.Buffer(shape, dtype))
        out = V.argument("out", layout.count, layout.dtype)
        with V.body():
            source = flat(plain, shape, dtype)
            each_element(layout.count, on_gpu, compute)
    return builder.get()


@cache
def unpack(shape: tuple[int, ...], dtype: str, layout: Layout, on_gpu: bool) -> tirx.PrimFunc:
    def compute(_block: Block, _thread: Expr, element: Expr) -> None:
        channel, pixel, _ = stored_position(replace(layout, block=1, halo=(0, 0, 0, 0)), element)
        V.store(out, element, as_type(source[element_at(layout, channel, pixel)], dtype))

    with V.prim_func() as builder:
        source = V.argument("source", layout.count, layout.dtype)
        plain = T.arg("plain", T.Buffer(shape, dtype))
        with V.body():
            out = flat(plain, shape, dtype)
            each_element(prod(shape), on_gpu, compute)
    return builder.get()
