"""A CUDA kernel's arguments, and the epilogue that finishes and stores one value."""

import math
from collections.abc import Callable

import numpy as np
from tvm import tirx
from tvm.ir import Expr

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, offset
from bitsweep.compiler.backends.cuda.grid import Private
from bitsweep.compiler.backends.interface import Signature
from bitsweep.compiler.ir.layout import Layout


def _number(value: float) -> Expr:
    return tirx.const(value, "float32")


def _clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    """The order of the comparisons lets NaN through."""
    return tirx.Select(value < low, low, tirx.Select(high < value, high, value))


def to_stored(dtype: str, value: Expr, zero: Expr | None = None) -> Expr:
    whole = tirx.nearbyint(value) if zero is None else tirx.nearbyint(value) + zero
    return tirx.Cast(dtype, tirx.min(tirx.max(whole, _number(0)), _number(np.iinfo(dtype).max)))


def _gelu_tanh(x: Expr) -> Expr:
    cubic = x * (x * x * _number(0.044715) + _number(1))
    return x * tirx.sigmoid(cubic * _number(math.sqrt(8 / math.pi)))


_OPERATIONS: dict[str, Callable[..., Expr]] = {
    "scale": lambda x, gain: x * gain,
    "shift": lambda x, shift: x + shift,
    "clamp": _clamp,
    "cap": lambda x, high: tirx.Select(high < x, high, x),
    "round": tirx.nearbyint,
    "add": lambda x, other, gain: other * gain + x,
    "multiply": lambda x, other, gain, shift: x * (other * gain + shift),
    "leaky_relu": lambda x, slope: tirx.Select(x < _number(0), x * slope, x),
    "sigmoid": tirx.sigmoid,
    "silu": lambda x: x * tirx.sigmoid(x),
    "hard_swish": lambda x: x * _clamp(x / _number(6) + _number(0.5), _number(0), _number(1)),
    "mish": lambda x: x * tirx.tanh(tirx.log(tirx.exp(x) + _number(1))),
    "gelu": lambda x: x * (tirx.erf(x * _number(0.5**0.5)) + _number(1)) * _number(0.5),
    "gelu_tanh": _gelu_tanh,
}


def element_at(layout: Layout, channel: V.Index, pixel: Pixel) -> V.Index:
    return offset(layout, channel // layout.block, pixel) + channel % layout.block


def stored_position(layout: Layout, element: Expr) -> tuple[Expr, Pixel, Expr]:
    """The channel and pixel of a stored element, and whether it lies inside the halo."""
    position, plane = element // layout.block, element // layout.block_stride
    y = position // layout.pitch % layout.rows - layout.halo[0]
    x = position % layout.pitch - layout.halo[1]
    channel = plane % layout.blocks * layout.block + element % layout.block
    is_inside = tirx.all(y >= 0, y < layout.height, x >= 0, x < layout.width)
    return channel, Pixel(plane // layout.blocks, y, x), is_inside


class CudaWriter:
    """Declares them in the CPU kernels' order: source, operands, constants and output."""

    def __init__(self, signature: Signature) -> None:
        kernel = self.kernel = signature.kernel
        self._program = signature.program
        self.source = V.argument("source", kernel.src.count, kernel.src.dtype)
        self._operands = [(V.argument("operand", o.count, o.dtype), o) for o in kernel.operands]
        self.constants = {each[0]: V.argument(*each) for each in signature.constants}
        self.out = V.argument("out", kernel.dst.count, kernel.dst.dtype)

    def write(self, cell: Private, thread: Expr, value: Expr, channel: Expr, pixel: Pixel) -> None:
        """`cell` holds the value between the steps, so that none is spelled out twice."""
        dst, operands = self.kernel.dst, iter(self._operands)
        result = tirx.Cast(dst.dtype, cell.get(thread, 0))
        cell.set(thread, 0, tirx.Cast("float32", value))
        for operation in self._program:
            numbers = self.constants["parameters"]
            values = [
                numbers[p.offset + (channel if p.per_channel else 0)] for p in operation.parameters
            ]
            if operation.kind in ("add", "multiply"):
                buffer, layout = next(operands)
                at = Pixel(pixel.image, 0, 0, 0) if layout.height == layout.width == 1 else pixel
                values.insert(0, tirx.Cast("float32", buffer[element_at(layout, channel, at)]))
            if operation.kind == "to_stored":
                result = to_stored(dst.dtype, cell.get(thread, 0), *values)
            else:
                cell.set(thread, 0, _OPERATIONS[operation.kind](cell.get(thread, 0), *values))
        V.store(self.out, element_at(dst, channel, pixel), result)

    def write_halo(self, element: Expr) -> None:
        V.store(self.out, element, tirx.const(self.kernel.dst.fill, self.kernel.dst.dtype))
