"""What every compute kernel shares: its arguments, and the epilogue that writes its output."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import get_args

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import (
    Pixel,
    fill_halo,
    flat,
    load_block,
    offset,
    share,
    tile_start,
)
from bitsweep.compiler.backends.algorithm import Signature
from bitsweep.compiler.backends.cpu.activations import ActivationFunctions
from bitsweep.compiler.backends.cpu.fixed_point import requantized
from bitsweep.compiler.backends.cpu.microkernels.interface import Tile
from bitsweep.compiler.backends.cpu.planes import SQUARE, write_planes
from bitsweep.compiler.ir.epilogue import Activation, Parameter
from bitsweep.compiler.ir.kernel import Kernel
from bitsweep.compiler.ir.layout import Layout

_ACTIVATED_TOGETHER = 2
"""Pixels. An activation is a long chain of dependent instructions, so two are interleaved.

LLVM breaks a vector of three blocks into scalars.
"""
_ONLY_ROUNDING = {"scale", "cap", "clamp", "to_stored"}


@dataclass(frozen=True, eq=False)
class RowTask:
    """One channel block of one chunk of the output's rows."""

    dst: Layout
    block: V.Index
    chunk: V.Index
    chunks: int
    hidden_zero: V.Index

    @contextmanager
    def rows(self) -> Iterator[tuple[V.Index, V.Index]]:
        """A loop that yields each row's image and y."""
        dst = self.dst
        first, last = share(dst.batch * dst.height, self.chunk, self.chunks)
        with T.serial(first, last + self.hidden_zero) as row:
            yield (0, row) if dst.batch == 1 else (row // dst.height, row % dst.height)


class Writer:
    """Declares the arguments: the source, the operands, the constants and the output."""

    def __init__(self, signature: Signature, rounds: bool) -> None:
        self._rounds = rounds
        kernel = self._kernel = signature.kernel
        self._program = signature.program
        has_activation = any(operation.kind in get_args(Activation) for operation in self._program)
        self._group = _ACTIVATED_TOGETHER if has_activation else 1
        rows = tirx.Var("rows", "int64") if kernel.is_open else None
        self.rows: Expr | None = None if rows is None else tirx.Cast("int32", rows)

        def tensor(name: str, layout: Layout) -> Buffer:
            if rows is None:
                return V.argument(name, layout.count, layout.dtype)
            return T.arg(name, T.Buffer((rows, layout.image_count), layout.dtype))

        self._declared = [tensor("source", kernel.src)]
        self._declared += [tensor("operand", layout) for layout in kernel.operands]
        self.constants = {constant[0]: V.argument(*constant) for constant in signature.constants}
        self._declared.append(tensor("out", kernel.dst))

    @contextmanager
    def body(self) -> Iterator[None]:
        """Inside it, every tensor is flat."""
        with V.body():
            if self.rows is not None:
                self._declared = [
                    flat(buffer, buffer.shape, buffer.dtype) for buffer in self._declared
                ]
            self._use(self._kernel, self._declared)
            yield

    def _use(self, kernel: Kernel, tensors: list[Buffer]) -> None:
        self._kernel, (*inputs, self._out) = kernel, tensors
        count, self.source = len(kernel.sources), inputs[0]
        self.sources = inputs[:count]
        self._operands = list(zip(inputs[1:], kernel.operands, strict=True))[count - 1 :]

    @contextmanager
    def each_image(self) -> Iterator[Kernel]:
        """A loop over an open batch, in which this writes the kernel for a batch of one."""
        whole, rows, one = self._kernel, self.rows, self._kernel.with_batch(1)
        with T.serial(rows) as image:
            pairs = zip(self._declared, (one.src, *one.operands, one.dst), strict=True)
            self._use(one, [V.Part(tensor, image * layout.count) for tensor, layout in pairs])
            self.rows = None
            yield one
        self._use(whole, self._declared)
        self.rows = rows

    def fill_halo(self, block: V.Index, part: V.Index, parts: int) -> None:
        fill_halo(self._out, self._kernel.dst, block, part, parts, self.hidden(0))

    @contextmanager
    def row_tasks(self, chunks: int, work: int) -> Iterator[RowTask]:
        """The outer loop of a kernel that treats each channel block alone. It fills the halo."""
        dst = self._kernel.dst
        with V.tasks(chunks * dst.blocks, work) as task:
            chunk, block = T.Bind(task // dst.blocks), T.Bind(task % dst.blocks)
            yield RowTask(dst, block, chunk, chunks, self.hidden(0))
            self.fill_halo(block, chunk, chunks)

    def write_tile(self, tile: Tile, pixels: Sequence[Pixel], first_block: V.Index) -> None:
        vectors = self._kernel.block // tile[0][0].lanes
        for block in range(len(tile[0]) // vectors):
            write = self._group_writer(first_block + block)
            values = [V.join([r.get() for r in row[block * vectors :][:vectors]]) for row in tile]
            for first in range(0, len(tile), self._group):
                write(values[first : first + self._group], pixels[first : first + self._group])

    def hidden(self, count: int) -> V.Index:
        """A loop's count plus a zero that LLVM cannot see, or it would unroll the whole loop."""
        return T.Bind(count + tirx.reinterpret("int32", self.constants["parameters"][0]))

    def writer(self, block: V.Index) -> Callable[[Expr, Pixel], None]:
        """Load a block's parameters once; return what finishes and stores one of its pixels."""
        write = self._group_writer(block)
        return lambda value, pixel: write([value], [pixel])

    def write_row(
        self, task: RowTask, image: V.Index, y: V.Index, read: Callable[[V.Index], Expr]
    ) -> None:
        """`read` gives the value at each x."""
        width = (dst := self._kernel.dst).width
        if dst.planar:
            row = T.alloc_buffer((width * dst.block,), dst.dtype)
            with T.serial(self.hidden(width)) as x:
                V.store(row, x * dst.block, V.cast(dst.dtype, read(x)))
            return write_planes(
                dst,
                task.block,
                Pixel(image, y, 0),
                lambda x, lane: V.load(row, x * dst.block + lane, SQUARE),
                partial(V.store, self._out),
            )
        write, count = self._group_writer(task.block), min(self._group, width)
        with T.serial(self.hidden(-(-width // count))) as group:
            first = tile_start(group, count, width)
            positions = [first + i for i in range(count)]
            write([read(x) for x in positions], [Pixel(image, y, x) for x in positions])

    def _group_writer(self, block: V.Index) -> Callable[[list[Expr], Sequence[Pixel]], None]:
        dst = self._kernel.dst
        loaded = [
            (operation.kind, [V.held(self._parameter(p, block)) for p in operation.parameters])
            for operation in self._program
        ]

        def write_fixed(values: list[Expr], pixels: Sequence[Pixel]) -> None:
            for value, pixel in zip(values, pixels, strict=True):
                operands = (_operand(*operand, block, pixel) for operand in self._operands)
                whole = requantized(value, loaded, operands, dst.dtype)
                V.store(self._out, offset(dst, block, pixel), whole)

        def write(values: list[Expr], pixels: Sequence[Pixel]) -> None:
            operands = iter(self._operands)
            if loaded or dst.dtype == "float32":
                values = [V.cast("float32", value) for value in values]
            for index, (kind, parameters) in enumerate(loaded):
                if kind in get_args(Activation):
                    rest = {later for later, _ in loaded[index + 1 :]}
                    is_rough = dst.dtype == "uint8" and rest <= _ONLY_ROUNDING
                    values = _through(kind, values, is_rough)
                elif kind == "round":
                    values = [V.cast("float32", V.round_to_int32(v, self._rounds)) for v in values]
                elif kind == "to_stored":
                    values = [
                        to_stored(dst.dtype, self._rounds, value, *parameters) for value in values
                    ]
                elif kind in ("add", "multiply"):
                    operand, apply = next(operands), _OPERATIONS[kind]
                    others = (V.cast("float32", _operand(*operand, block, p)) for p in pixels)
                    values = [
                        apply(*pair, *parameters) for pair in zip(values, others, strict=True)
                    ]
                else:
                    values = [_OPERATIONS[kind](value, *parameters) for value in values]
            for value, pixel in zip(values, pixels, strict=True):
                V.store(self._out, offset(dst, block, pixel), value)

        return write_fixed if "fixed" in self.constants else write

    def _parameter(self, parameter: Parameter, block: V.Index) -> Expr:
        buffer = self.constants["fixed" if "fixed" in self.constants else "parameters"]
        if parameter.per_channel:
            return V.load(buffer, parameter.offset + block * self._kernel.block, self._kernel.block)
        return tirx.Broadcast(buffer[parameter.offset], self._kernel.block)


def _through(activation: str, values: list[Expr], rough: bool) -> list[Expr]:
    block, together = V.lanes_of(values[0]), V.held(V.join(values))
    lanes = block * len(values)
    result = V.held(getattr(ActivationFunctions(lanes, rough), activation)(together))
    return [tirx.Shuffle([result], list(range(at, at + block))) for at in range(0, lanes, block)]


def _leaky_relu(value: Expr, slope: Expr) -> Expr:
    value = V.held(value)
    return tirx.Select(value < V.like(value, 0), value * slope, value)


def _operand(buffer: Buffer, layout: Layout, block: V.Index, pixel: Pixel) -> Expr:
    is_gate = layout.height == layout.width == 1
    return load_block(buffer, layout, block, Pixel(pixel.image, 0, 0, 0) if is_gate else pixel)


def to_stored(dtype: str, rounds: bool, value: Expr, zero: Expr | None = None) -> Expr:
    """Round a capped value, add the zero point, and saturate."""
    total = V.round_to_int32(value, rounds)
    return V.saturate(dtype, total if zero is None else total + V.cast("int32", zero))


_OPERATIONS: dict[str, Callable[..., Expr]] = {
    "scale": lambda value, gain: value * gain,
    "shift": lambda value, shift: value + shift,
    "clamp": V.clamp,
    "cap": V.cap,
    "add": lambda value, operand, gain: operand * gain + value,
    "multiply": lambda value, operand, gain, shift: value * (operand * gain + shift),
    "leaky_relu": _leaky_relu,
}
