"""Small helpers for writing explicit-vector TIR.

In the generators a Python `for` unrolls, and `with T.serial(...)` emits a loop. Where `lanes` is
not given, a vector holds one block of channels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import IRBuilder
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.kernels.layout import block_size

Index: TypeAlias = Expr | int

OPAQUE_PATTERN = 8
_RAISED_ZERO = 0x4B400000
_WORTH_THREADS = 16_384


@contextmanager
def prim_func() -> Iterator[IRBuilder]:
    """Open a PrimFunc that TVM will neither fuse nor schedule. Call `.get()` after the block."""
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_attr({"tirx.noalias": True, "tirx.is_scheduled": True, "op_pattern": OPAQUE_PATTERN})
        yield builder


def body() -> AbstractContextManager[None]:
    """The block after the arguments. RewriteDataflowReshape crashes on a function without one."""
    return T.sblock("root")


def argument(name: str, count: int, dtype: str) -> Buffer:
    return T.arg(name, T.Buffer((count,), dtype))


def tasks(count: int, work: int) -> AbstractContextManager[Expr]:
    """A loop that is shared among threads if `work`, in operations, repays waking them.

    The runtime gives each thread one contiguous range.
    """
    return T.parallel(count) if count > 1 and work >= _WORTH_THREADS else T.serial(count)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def splat(value: float, dtype: str, lanes: int = 0) -> Expr:
    scalar, lanes = tirx.const(value, dtype), lanes or block_size()
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)


def _places(offset: Index, lanes: int) -> Index:
    return offset if lanes == 1 else tirx.Ramp(offset, 1, lanes or block_size())


def load(buffer: Buffer, offset: Index, lanes: int = 0) -> Expr:
    return buffer[_places(offset, lanes)]


def store(buffer: Buffer, offset: Index, value: Expr, lanes: int = 0) -> None:
    T.buffer_store(buffer, value, [_places(offset, lanes)])


def cast(dtype: str, value: Expr, lanes: int = 0) -> Expr:
    return tirx.Cast(dtype if lanes == 1 else f"{dtype}x{lanes or block_size()}", value)


def join(vectors: Sequence[Expr]) -> Expr:
    """Concatenate the native vectors, or the scalars, of one channel block."""
    return (
        vectors[0] if len(vectors) == 1 else tirx.Shuffle(list(vectors), list(range(block_size())))
    )


def round_to_int32(value: Expr, has_instruction: bool) -> Expr:
    """Round half to even. What is below the range of int32 stays below any stored value."""
    if not has_instruction:
        # The sum has no bits left for a fraction, so adding rounds. The value is capped already.
        raised = tirx.Max(value, splat(-(2**22), "float32")) + splat(1.5 * 2**23, "float32")
        return tirx.reinterpret(f"int32x{block_size()}", raised) - splat(_RAISED_ZERO, "int32")
    return tirx.call_llvm_pure_intrin(f"int32x{block_size()}", "llvm.lrint", value)


def prefetch(buffer: Buffer, offset: Index) -> None:
    """Pull one cache line in for reading. The call's type must be void."""
    T.evaluate(tirx.call_intrin("void", "tirx.prefetch", tirx.address_of(buffer[offset]), 0, 3, 1))


def element_and_lanes(value: Expr) -> tuple[str, int]:
    element, _, lanes = str(value.ty.dtype).partition("x")
    return element, int(lanes or 1)


class Register:
    """One mutable vector. Small global-scope buffers go on the stack, then into registers."""

    def __init__(self, value: Expr) -> None:
        # TVM reuses dead buffers, and fails if their elements are vectors of different widths.
        element, self.lanes = element_and_lanes(value)
        self._cell = T.alloc_buffer((self.lanes,), element)
        self.set(value)

    def get(self) -> Expr:
        return load(self._cell, 0, self.lanes)

    def set(self, value: Expr) -> None:
        store(self._cell, 0, value, self.lanes)


def held(value: Expr) -> Expr:
    """Compute a vector once for several uses.

    T.Bind is for indices only: TVM analyses the range of what is bound, which on vectors can take
    exponential time or crash.
    """
    return Register(value).get()


def cap(value: Expr, high: Expr) -> Expr:
    """The order of the comparison lets NaN through."""
    value = held(value)
    return tirx.Select(high < value, high, value)


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    value = held(value)
    return cap(tirx.Select(value < low, low, value), high)
