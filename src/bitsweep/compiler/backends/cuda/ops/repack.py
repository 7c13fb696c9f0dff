"""Between plain tensors and blocked ones."""

from functools import cache

from tvm import tirx

from bitsweep.compiler.backends.cuda.ops.window import one_thread_each, strips
from bitsweep.compiler.backends.cuda.writer import Batch, carrier, listed
from bitsweep.compiler.backends.interface import Quantizing
from bitsweep.compiler.ir.layout import Layout
from bitsweep.program.sizes import product_of

TEMPLATE = "repack.cuh"


@cache
def pack(shape: tuple[int, ...], dtype: str, layout: Layout, how: Quantizing) -> tirx.PrimFunc:
    batch = Batch(layout, shape[0] < 0)
    numbers = [f"{how[0].hex()}f", how[1]] if how else []
    body = f"bs::pack<{batch.c_layout(layout)}>({listed('plain', 'out', batch.in_c, *numbers)});"
    arguments = ("plain", batch.plain_shape(shape), dtype), batch.argument("out", layout)
    return carrier(arguments, one_thread_each(body, product_of(batch.size, strips(layout))))


@cache
def unpack(shape: tuple[int, ...], dtype: str, layout: Layout) -> tirx.PrimFunc:
    batch = Batch(layout, shape[0] < 0)
    body = f"bs::unpack<{batch.c_layout(layout)}>(source, plain, {batch.in_c});"
    arguments = batch.argument("source", layout), ("plain", batch.plain_shape(shape), dtype)
    return carrier(arguments, one_thread_each(body, product_of(batch.size, *layout.shape[1:])))
