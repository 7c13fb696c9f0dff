"""Kernels that copy integers to int64, and let through only those within two bounds.

The lower bound is included and the upper is not. A CPU stops with an error. A GPU cannot stop, so
it gives 0 in the value's place, and leaves a record for the host.
"""

from collections.abc import Sequence
from math import prod

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import flat
from bitsweep.compiler.ir.guards import FAULT_WORDS, MESSAGE, NUMBER
from bitsweep.compiler.ir.ranges import shape_with_variables

_MESSAGE_BYTES = 512
_GPU_THREADS = 128


def cpu_guard(form: Sequence[int], dtype: str, message: str) -> tirx.PrimFunc:
    shape = shape_with_variables(form)
    with V.prim_func() as builder:
        T.func_attr({MESSAGE: message})
        given = T.arg("values", T.Buffer(shape, dtype))
        bounds = T.arg("bounds", T.Buffer((2,), "int64"))
        result = T.arg("checked", T.Buffer(shape, "int64"))
        with V.body():
            values, checked = flat(given, shape, dtype), flat(result, shape, "int64")
            with T.serial(prod(shape)) as at:
                V.store(checked, at, value := tirx.Cast("int64", values[at]))
                with V.when(_is_outside(value, bounds)):
                    _raise(message, value, bounds[0], bounds[1])
    return builder.get()


def gpu_guard(form: Sequence[int], dtype: str, message: str, number: int) -> tirx.PrimFunc:
    shape = shape_with_variables(form)
    blocks = (prod(shape) + _GPU_THREADS - 1) // _GPU_THREADS
    with V.prim_func() as builder:
        T.func_attr({MESSAGE: message, NUMBER: number})
        given = T.arg("values", T.Buffer(shape, dtype))
        bounds = T.arg("bounds", T.Buffer((2,), "int64"))
        result = T.arg("checked", T.Buffer(shape, "int64"))
        fault = T.arg("fault", T.Buffer((FAULT_WORDS,), "int64"))
        with V.body():
            values, checked = flat(given, shape, dtype), flat(result, shape, "int64")
            with (
                T.thread_binding(0, blocks, thread="blockIdx.x") as block,
                T.thread_binding(0, _GPU_THREADS, thread="threadIdx.x") as thread,
                V.when((at := block * _GPU_THREADS + thread) < prod(shape)),
            ):
                value = tirx.Cast("int64", values[at])
                is_outside = _is_outside(value, bounds)
                V.store(checked, at, tirx.Select(is_outside, V.like(value, 0), value))
                # Threads that race here differ only in the value, and any of theirs will do.
                with V.when(tirx.all(is_outside, tirx.EQ(fault[0], V.like(value, 0)))):
                    for word, fact in enumerate(
                        (V.like(value, number), value, bounds[0], bounds[1])
                    ):
                        V.store(fault, word, fact)
    return builder.get()


def _is_outside(value: Expr, bounds: tirx.Buffer) -> Expr:
    return tirx.any(value < bounds[0], value >= bounds[1])


def _raise(message: str, *numbers: Expr) -> None:
    """TVM's own assertion cannot show a number."""
    letters = V.scratch(_MESSAGE_BYTES, "int8")
    # TVM would shrink the buffer to the elements that it sees used.
    V.store(letters, _MESSAGE_BYTES - 1, tirx.const(0, "int8"))
    text, room = tirx.address_of(letters[0]), tirx.const(_MESSAGE_BYTES, "int32")
    T.evaluate(tirx.call_extern("int32", "snprintf", text, room, message, *numbers))
    T.evaluate(tirx.call_extern("void", "TVMFFIErrorSetRaisedFromCStr", "ValueError", text))
    T.evaluate(tirx.tvm_throw_last_error())
