"""Space to depth, from a plain tensor straight to a blocked one, as in a detector's first layer.

It is known by where its elements go, whether slices and a concatenation spell it, or a transpose.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from tvm import tirx
from tvm.ir import Call, Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.algorithm import Constants, KernelData
from bitsweep.compiler.backends.cpu.algorithm import RowAlgorithm, RowChunks
from bitsweep.compiler.backends.cpu.ops.pick import traced_moves
from bitsweep.compiler.backends.cpu.planes import SQUARE, has_squares, squares, transposed
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.backends.patterns import Pattern, as_image, axes_of
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.epilogue import Step
from bitsweep.compiler.ir.graph import Graph, op_name, shape_of, sizes_of
from bitsweep.compiler.ir.kernel import Kernel, Operator
from bitsweep.compiler.ir.layout import USUAL_BLOCK
from bitsweep.compiler.ir.moves import is_move, moved

_LARGEST_STEP = 4


@dataclass(frozen=True)
class SpaceToDepth(Operator):
    """Each channel takes every `step`-th row and column of an image, from one of `starts` on."""

    step: int
    starts: tuple[int, ...]

    def names(self, kernel: Kernel) -> tuple[str, str]:
        dst = kernel.dst
        return f"space_to_depth_{kernel.src.channels}to{dst.channels}", f"{dst.height}x{dst.width}"

    @property
    def only_picks(self) -> bool:
        return True


def _match(graph: Graph, call: Call, block: int = USUAL_BLOCK) -> KernelCall | None:
    if len(shape_of(call) or ()) != 4 or not has_squares(dst := as_image(call, block)):
        return None
    if op_name(call) == "concat" and axes_of(call.attrs.axis, 4) == [1]:
        parts = list(graph.value(call.args[0]).fields)
    elif is_move(graph, call):
        parts = [call]
    else:
        return None
    if not traced_moves(graph, parts[0])[1]:
        return None
    sources, moves, roundings = zip(*(traced_moves(graph, part) for part in parts), strict=True)
    source, shape = sources[0], shape_of(sources[0]) or ()
    if len(shape) != 4 or not all(other.same_as(source) for other in sources):
        return None
    step = shape[3] // dst.width
    if not 1 < step <= _LARGEST_STEP or shape[0] != dst.batch:
        return None
    if len({tuple(rounding.kind for rounding in steps) for steps in roundings}) > 1:
        return None
    if (starts := _starts(graph, shape, moves, step)) is None:
        return None
    widths = [sizes_of(part)[1] for part in parts]
    steps = tuple(
        Step(alike[0].kind, np.hstack([s.values for s in alike]).repeat(widths, axis=1))
        for alike in zip(*roundings, strict=True)
    )
    src = replace(as_image(source, 1), planar=True)
    return KernelCall(Kernel(SpaceToDepth(step, starts), src, dst), (source,), None, steps)


def _starts(
    graph: Graph, shape: tuple[int, ...], moves: Sequence[Sequence[Call]], step: int
) -> tuple[int, ...] | None:
    """None unless the moves of each part take their elements as this operator does."""
    indices = np.arange(prod(shape), dtype=np.int32).reshape(shape)
    parts = []
    for part_moves in moves:
        part = indices
        for move in part_moves:
            part = moved(graph, move, part)
        parts.append(part)
    places = np.concatenate(parts, axis=1)
    image, _, y, x = np.ix_(*map(np.arange, places.shape))
    starts = places[:1, :, :1, :1]
    expected = starts + image * prod(shape[1:]) + (y * shape[3] + x) * step
    return tuple(starts.ravel().tolist()) if (places == expected).all() else None


def _build(graph: Graph, call: Call, block: int) -> KernelCall:
    built = _match(graph, call, block)
    assert built
    return built


_PATTERN = Pattern(
    ("concat", "reshape"),
    _build,
    when=lambda graph, call: bool(_match(graph, call)),
    sources=lambda graph, call: _build(graph, call, USUAL_BLOCK).inputs,
)


def _load_strided(source: Buffer, at: V.Index, step: int) -> Expr:
    """A square's width of elements. The last load is moved back, so as to end with them."""
    last = (SQUARE - 1) * step
    firsts = [min(load * SQUARE, last + 1 - SQUARE) for load in range(step)]
    loaded = [first + lane for first in firsts for lane in range(SQUARE)]
    vectors = [V.load(source, at + first, SQUARE) for first in firsts]
    return tirx.Shuffle(vectors, [loaded.index(x * step) for x in range(SQUARE)])


class StridedPlanes(RowAlgorithm[SpaceToDepth]):
    operator = SpaceToDepth
    patterns = (_PATTERN,)

    def constants(
        self, kernel: Kernel[SpaceToDepth], choice: RowChunks, data: KernelData
    ) -> Constants:
        starts = np.array(kernel.op.starts, np.int32)
        return {"starts": np.pad(starts, (0, -len(starts) % kernel.block), "edge")}

    def emit(self, writer: Writer, kernel: Kernel[SpaceToDepth], choice: RowChunks) -> None:
        src, dst, step, lanes = kernel.src, kernel.dst, kernel.op.step, kernel.block
        with writer.row_tasks(choice.chunks, dst.count) as task:
            row = T.alloc_buffer((dst.width * lanes,), "float32")
            with task.rows() as (image, y):
                with squares(dst) as (lane, x):
                    shift = T.Bind(image * src.image_count + (y * src.width + x) * step)
                    starts = V.Part(writer.constants["starts"], task.block * lanes + lane)
                    planes = [
                        _load_strided(writer.source, T.Bind(starts[i] + shift), step)
                        for i in range(SQUARE)
                    ]
                    for i, value in enumerate(transposed(planes)):
                        V.store(row, (x + i) * lanes + lane, value)
                writer.write_row(task, image, y, lambda x: V.load(row, x * lanes, lanes))
