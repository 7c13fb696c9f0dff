"""A grid of thread blocks. On a CPU, the same loop nest runs thread by thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V


@dataclass(frozen=True)
class Gpu:
    """Unless `is_real`, the same loop nests are written for a CPU, to test them."""

    name: str
    is_real: bool = True
    lanes: int = 4


_THREADS_FOR_ELEMENTS = 256


@dataclass(frozen=True, eq=False)
class Private:
    """An array that each thread has one of."""

    buffer: Buffer
    pitch: int

    def get(self, thread: V.Index, index: V.Index) -> Expr:
        return self.buffer[thread * self.pitch + index]

    def set(self, thread: V.Index, index: V.Index, value: Expr) -> None:
        T.buffer_store(self.buffer, value, [thread * self.pitch + index])


@dataclass(frozen=True, eq=False)
class Block:
    """`thread` is None where the threads take turns."""

    index: Expr
    size: int
    thread: Expr | None

    def shared(self, count: int, dtype: str) -> Buffer:
        return T.alloc_buffer((count,), dtype, scope="global" if self.thread is None else "shared")

    def private(self, count: int, dtype: str) -> Private:
        if self.thread is None:
            return Private(T.alloc_buffer((self.size * count,), dtype), count)
        return Private(T.alloc_buffer((count,), dtype, scope="local"), 0)

    @contextmanager
    def threads(self) -> Iterator[Expr]:
        """What every thread does, up to a barrier."""
        if self.thread is None:
            with T.serial(self.size) as thread:
                yield thread
        else:
            yield self.thread
            T.evaluate(T.tvm_storage_sync("shared"))

    def byte_dot(self, total: Expr, x: Expr, w: Expr) -> Expr:
        """Each of x and w holds four signed bytes."""
        if self.thread is not None:
            return tirx.call_pure_extern("int32", "__dp4a", x, w, total)
        for shift in (0, 8, 16, 24):
            a, b = (tirx.Cast("int32", tirx.Cast("int8", each >> shift)) for each in (x, w))
            total = total + a * b
        return total


@contextmanager
def blocks(count: int, size: int, on_gpu: bool) -> Iterator[Block]:
    if not on_gpu:
        with T.serial(count) as index:
            yield Block(index, size, None)
        return
    with (
        T.thread_binding(0, count, thread="blockIdx.x") as index,
        T.thread_binding(0, size, thread="threadIdx.x") as thread,
    ):
        yield Block(index, size, thread)


def each_element(count: int, on_gpu: bool, compute: Callable[[Block, Expr, Expr], None]) -> None:
    """Calls `compute` with the block, the thread and the element, one thread for each."""
    size = _THREADS_FOR_ELEMENTS
    with blocks(-(-count // size), size, on_gpu) as block, block.threads() as thread:
        element = block.index * size + thread
        with V.when(element < count):
            compute(block, thread, element)
