"""Resizing, cropping and mirrored padding: each pixel is a blend of a few rows and columns.

The importer spells these as gathers, weights and sums along one axis at a time. Each of those
joins the kernel before it, so one kernel is left.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Self

import numpy as np
from tvm import tirx
from tvm.ir import Call, Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, load_block, share, tile_start
from bitsweep.compiler.backends.algorithm import Constants, KernelData
from bitsweep.compiler.backends.cpu.algorithm import RowAlgorithm, RowChunks
from bitsweep.compiler.backends.cpu.planes import SQUARE, has_squares, write_planes
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.backends.patterns import Pattern, as_image
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.constants import evaluate, is_constant
from bitsweep.compiler.ir.graph import Graph, op_name, shape_of, sizes_of
from bitsweep.compiler.ir.kernel import Kernel, Operator
from bitsweep.compiler.ir.moves import is_image, is_move, slices_of

_MOST_TAPS = 32
_ROUNDING = 1e-5
_AXES = ("rows", "columns")


@dataclass(frozen=True)
class Taps:
    """Along one axis, [tap][output]: the source's positions, and their weights."""

    positions: tuple[tuple[int, ...], ...]
    weights: tuple[tuple[float, ...], ...]

    @classmethod
    def of(cls, positions: np.ndarray, weights: np.ndarray | float = 1.0) -> Self:
        both = np.atleast_2d(positions), np.broadcast_to(weights, np.atleast_2d(positions).shape)
        return cls(*(tuple(map(tuple, array.tolist())) for array in both))

    @property
    def only_picks(self) -> bool:
        return len(self.weights) == 1 and set(self.weights[0]) == {1}

    def at(self, outputs: np.ndarray | slice) -> Self:
        return self.of(np.array(self.positions)[:, outputs], np.array(self.weights)[:, outputs])


@dataclass(frozen=True)
class Resample(Operator):
    taps: tuple[Taps, Taps]

    def names(self, kernel: Kernel) -> tuple[str, str]:
        return f"resample_{kernel.dst.channels}", f"{kernel.dst.height}x{kernel.dst.width}"

    @property
    def only_picks(self) -> bool:
        return all(taps.only_picks for taps in self.taps)

    def writes_planes(self, kernel: Kernel) -> bool:
        return kernel.dst.dtype == "float32" and has_squares(kernel.dst)

    def origins(self, kernel: Kernel) -> Sequence[int] | None:
        sums = np.concatenate([np.sum(taps.weights, axis=0) for taps in self.taps])
        return [0] * kernel.dst.channels if abs(sums - 1).max() < _ROUNDING else None


@dataclass(frozen=True, eq=False)
class _Blend:
    source: Expr
    taps: tuple[Taps, Taps]

    @classmethod
    def behind(cls, graph: Graph, tensor: Expr) -> Self | None:
        call = KernelCall.match(graph.value(tensor))
        if call and isinstance(op := call.kernel.op, Resample):
            return cls(call.inputs[0], op.taps)
        return None

    def along(self, axis: int, taps: Taps) -> Self:
        return replace(self, taps=(self.taps[0], taps) if axis else (taps, self.taps[1]))


def _picked(graph: Graph, call: Call) -> _Blend | None:
    source = call.args[0]
    if not is_move(graph, call) or sizes_of(source)[:2] != sizes_of(call)[:2]:
        return None
    if not is_image(graph, source):
        return None
    rows, columns = (Taps.of(np.arange(size)) for size in sizes_of(source)[2:])
    blend = _Blend.behind(graph, source) or _Blend(source, (rows, columns))
    if op_name(call) == "take":
        axis = int(call.attrs.axis) % 4 - 2
        picked = evaluate(graph, call.args[1])
        return blend.along(axis, blend.taps[axis].at(picked)) if axis >= 0 else None
    batch, channels, down, across = slices_of(graph, call) or ()
    if min(batch.step or 1, channels.step or 1) < 0:
        return None
    return replace(blend, taps=(blend.taps[0].at(down), blend.taps[1].at(across)))


def _weighted(graph: Graph, call: Call) -> _Blend | None:
    tensor, factor = call.args
    if shape_of(tensor) != shape_of(call) or not is_constant(graph, factor):
        return None
    if not (blend := _Blend.behind(graph, tensor)):
        return None
    weights = evaluate(graph, factor)
    shape = (1, 1, 1, 1, *weights.shape)[-4:]
    if weights.size == 1 or weights.size not in shape[2:]:
        return None
    taps = blend.taps[axis := shape[2:].index(weights.size)]
    scaled = np.array(taps.weights) * weights.ravel()
    return blend.along(axis, Taps.of(np.array(taps.positions), scaled))


def _summed(graph: Graph, call: Call) -> _Blend | None:
    one, other = (_Blend.behind(graph, term) for term in call.args)
    if not (one and other and one.source.same_as(other.source)):
        return None
    axis = int(one.taps[0] == other.taps[0])
    first, second = one.taps[axis], other.taps[axis]
    if one.taps[1 - axis] != other.taps[1 - axis] or len({*map(shape_of, call.args)}) > 1:
        return None
    both = Taps(first.positions + second.positions, first.weights + second.weights)
    return one.along(axis, both) if len(both.weights) <= _MOST_TAPS else None


_BLENDS = {"take": _picked, "strided_slice": _picked, "multiply": _weighted, "add": _summed}


def _blend(graph: Graph, call: Call) -> _Blend | None:
    return _BLENDS[op_name(call)](graph, call) if len(shape_of(call) or ()) == 4 else None


def _build(graph: Graph, call: Call, block: int) -> KernelCall:
    blend = _blend(graph, call)
    assert blend
    kernel = Kernel(Resample(blend.taps), as_image(blend.source, block), as_image(call, block))
    return KernelCall(kernel, (blend.source,))


_PATTERN = Pattern(tuple(_BLENDS), _build, when=lambda graph, call: bool(_blend(graph, call)))


class Resampling(RowAlgorithm[Resample]):
    operator = Resample
    patterns = (_PATTERN,)

    def constants(self, kernel: Kernel[Resample], choice: RowChunks, data: KernelData) -> Constants:
        tables: dict[str, np.ndarray] = {}
        for name, taps in zip(_AXES, kernel.op.taps, strict=True):
            tables[name] = np.array(taps.positions, np.int32).T.ravel()
            tables[f"{name}_weights"] = np.array(taps.weights, np.float32).T.ravel()
        return tables

    def emit(self, writer: Writer, kernel: Kernel[Resample], choice: RowChunks) -> None:
        if kernel.dst.planar:
            return self._emit_planes(writer, kernel, choice)
        src, lanes = kernel.src, kernel.block
        blender = partial(_blender, writer, kernel, lanes)
        with writer.row_tasks(choice.chunks, kernel.dst.count) as task, task.rows() as (image, y):
            down = blender(0, y)

            def column(x: V.Index) -> Expr:
                return down(
                    lambda at: load_block(writer.source, src, task.block, Pixel(image, at, x))
                )

            if kernel.op.taps[0].only_picks or kernel.dst.width < src.width:
                writer.write_row(task, image, y, lambda x: blender(1, x)(column))
                return
            row = T.alloc_buffer((src.width * lanes,), "float32")
            with T.serial(writer.hidden(src.width)) as x:
                V.store(row, x * lanes, column(x))
            writer.write_row(
                task, image, y, lambda x: blender(1, x)(lambda at: V.load(row, at * lanes, lanes))
            )

    def _emit_planes(self, writer: Writer, kernel: Kernel[Resample], choice: RowChunks) -> None:
        """Only the source's few rows are transposed. The result's are then blended as planes."""
        src, dst = kernel.src, kernel.dst
        planes, lanes = _widened_planes(writer, kernel), self.machine.lanes
        lanes = lanes if lanes <= dst.width else SQUARE
        with V.tasks(choice.chunks * dst.channels, dst.count) as task:
            first, last = share(dst.batch * dst.height, task // dst.channels, choice.chunks)
            with T.serial(first, last) as row:
                plane = T.Bind(row // dst.height * dst.channels + task % dst.channels)
                y = T.Bind(row % dst.height)
                down = _blender(writer, kernel, lanes, 0, y)
                with T.serial(writer.hidden(-(-dst.width // lanes))) as run:
                    x = tile_start(run, lanes, dst.width)
                    column = V.Part(planes, plane * src.height * dst.width + x)
                    value = down(lambda at: V.load(column, at * dst.width, lanes))
                    V.store(writer.out, (plane * dst.height + y) * dst.width + x, value)


def _widened_planes(writer: Writer, kernel: Kernel[Resample]) -> Buffer:
    """The source as planes, blended along its rows only."""
    src, lanes = kernel.src, kernel.block
    widened = replace(kernel.dst, height=src.height)
    planes = V.scratch(widened.count, "float32")
    with V.tasks(src.batch * src.height * src.blocks, widened.count) as task:
        row, block = T.Bind(task // src.blocks), T.Bind(task % src.blocks)
        image, y = T.Bind(row // src.height), T.Bind(row % src.height)
        pixels = T.alloc_buffer((widened.width * lanes,), "float32")
        with T.serial(writer.hidden(widened.width)) as x:
            across = _blender(writer, kernel, lanes, 1, x)
            value = across(lambda at: load_block(writer.source, src, block, Pixel(image, y, at)))
            V.store(pixels, x * lanes, V.cast("float32", value))
        write_planes(
            widened,
            block,
            Pixel(image, y, 0),
            lambda x, lane: V.load(pixels, x * lanes + lane, SQUARE),
            partial(V.store, planes),
        )
    return planes


def _blender(
    writer: Writer, kernel: Kernel[Resample], lanes: int, axis: int, output: V.Index
) -> Callable[[Callable[[V.Index], Expr]], Expr]:
    """Loads one output's taps; returns what blends the values at their positions."""
    taps, name, tables = kernel.op.taps[axis], _AXES[axis], writer.constants
    places = [output * len(taps.weights) + tap for tap in range(len(taps.weights))]
    positions = [T.Bind(tables[name][place]) for place in places]
    if taps.only_picks:
        return lambda read: read(positions[0])
    weights = [V.held(tirx.Broadcast(tables[f"{name}_weights"][p], lanes)) for p in places]
    return lambda read: reduce(
        add, (V.cast("float32", read(p)) * w for p, w in zip(positions, weights, strict=True))
    )
