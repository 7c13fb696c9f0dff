"""Between plain tensors and blocked ones."""

from functools import cache
from math import prod

from tvm import tirx

from bitsweep.compiler.backends.cuda.ops.window import one_thread_each, strips
from bitsweep.compiler.backends.cuda.writer import c_layout, carrier, listed
from bitsweep.compiler.backends.interface import Quantizing
from bitsweep.compiler.ir.layout import Layout

TEMPLATE = "repack.cuh"


@cache
def pack(shape: tuple[int, ...], dtype: str, layout: Layout, how: Quantizing) -> tirx.PrimFunc:
    numbers = [f"{how[0].hex()}f", how[1]] if how else []
    body = f"bs::pack<{c_layout(layout)}>({listed('plain', 'out', *numbers)});"
    arguments = ("plain", shape, dtype), ("out", [layout.count], layout.dtype)
    return carrier(arguments, one_thread_each(body, strips(layout)))


@cache
def unpack(shape: tuple[int, ...], dtype: str, layout: Layout) -> tirx.PrimFunc:
    body = f"bs::unpack<{c_layout(layout)}>(source, plain);"
    arguments = ("source", [layout.count], layout.dtype), ("plain", shape, dtype)
    return carrier(arguments, one_thread_each(body, prod(shape)))
