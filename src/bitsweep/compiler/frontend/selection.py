"""TopK, NonZero, NonMaxSuppression and Shape as code inside the library.

TVM's own call functions that only its compiler registers. Any size here may be symbolic.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from tvm import te, tirx
from tvm.ir import Expr
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends.vectors import Index, Register, held, when

_INDEX = "int64"
_Outputs = Sequence[tuple[Sequence[Index], str]]


def _index(value: Index) -> Expr:
    """TVM's shapes must be plain numbers or variables wherever they can be."""
    if isinstance(value, int | tirx.IntImm):
        return tirx.const(int(value), _INDEX)
    return value if str(value.ty.dtype) == _INDEX else tirx.Cast(_INDEX, value)


class _Heap:
    """Pops `positions[:size]` best first, and the lower of two equal ones first."""

    def __init__(
        self, positions: Any, size: Expr, key: Callable[[Expr], Expr], largest: bool
    ) -> None:
        self._positions, self._key, self._largest = positions, key, largest
        self.size = Register(size)
        with T.serial(_index(0), size // 2) as step:
            self._sink(size // 2 - 1 - step)

    def pop(self) -> Expr:
        best = held(self._positions[0])
        self.size.set(self.size.get() - 1)
        self._positions[0] = self._positions[self.size.get()]
        self._sink(_index(0))
        return best

    def _beats(self, one: Expr, other: Expr) -> Expr:
        first, second = held(self._key(one)), held(self._key(other))
        is_ahead = first > second if self._largest else first < second
        return tirx.any(is_ahead, tirx.all(tirx.EQ(first, second), one < other))

    def _sink(self, start: Expr) -> None:
        positions, size, parent = self._positions, self.size.get(), Register(start)
        with T.While(2 * parent.get() + 1 < size):
            child = Register(2 * parent.get() + 1)
            sibling = held(tirx.Min(child.get() + 1, size - 1))
            with when(self._beats(positions[sibling], positions[child.get()])):
                child.set(sibling)
            upper, lower = held(positions[parent.get()]), held(positions[child.get()])
            is_misplaced = held(tirx.Cast(_INDEX, self._beats(lower, upper))) > 0
            with when(is_misplaced):
                positions[parent.get()], positions[child.get()] = lower, upper
            parent.set(tirx.Select(is_misplaced, child.get(), size))


def _extern(
    name: str, inputs: list[te.Tensor], outputs: _Outputs, write: Callable[..., None]
) -> list[te.Tensor]:
    """`write` gets the inputs and then the outputs, each indexed as one row."""

    def body(given: list[tirx.Buffer], made: list[tirx.Buffer]) -> tirx.Stmt:
        with IRBuilder() as builder, T.seq_scope():
            write(*map(T.buffer_proxy, (*given, *made)))
        return builder.get()

    shapes = [list(map(_index, shape)) for shape, _ in outputs]
    buffers = [
        tirx.decl_buffer(shape, dtype, name, layout=None)
        for shape, (_, dtype) in zip(shapes, outputs, strict=True)
    ]
    made = te.extern(shapes, inputs, body, name=name, out_buffers=buffers)
    return made if isinstance(made, list) else [made]


def shape_tensor(data: te.Tensor, start: int, end: int) -> list[te.Tensor]:
    sizes = list(data.shape)[start:end]

    def size_at(position: Expr) -> Expr:
        picked = _index(0)
        for axis, size in enumerate(sizes):
            picked = tirx.Select(position == axis, _index(size), picked)
        return picked

    return [te.compute((len(sizes),), size_at, "sizes")]


def top_k(data: te.Tensor, k: Index, axis: int, largest: bool) -> list[te.Tensor]:
    """The values, and their positions along the axis."""
    sizes, axis = list(data.shape), axis % len(data.shape)
    outer, length, inner = map(_index, (prod(sizes[:axis]), sizes[axis], prod(sizes[axis + 1 :])))

    def write(source: Any, values: Any, indices: Any) -> None:
        positions = T.buffer_proxy(T.alloc_buffer((tirx.Max(length, _index(1)),), _INDEX))
        with T.serial(_index(0), outer * inner) as row:

            def at(position: Expr, extent: Index) -> Expr:
                return (row // inner * extent + position) * inner + row % inner

            with T.serial(_index(0), length) as position:
                positions[position] = position
            heap = _Heap(positions, length, lambda position: source[at(position, length)], largest)
            with T.serial(_index(0), _index(k)) as rank:
                best = heap.pop()
                values[at(rank, k)], indices[at(rank, k)] = source[at(best, length)], best

    shape = [*sizes[:axis], k, *sizes[axis + 1 :]]
    return _extern("top_k", [data], [(shape, str(data.dtype)), (shape, _INDEX)], write)


def nonzero(mask: te.Tensor) -> list[te.Tensor]:
    """The coordinates of its true elements, in the first rows of a table, and their count."""
    sizes = list(map(_index, mask.shape))

    def write(source: Any, rows: Any, count: Any) -> None:
        count[0] = _index(0)
        with T.serial(_index(0), prod(sizes)) as position, when(source[position]):
            for axis, size in enumerate(sizes):
                rows[count[0] * len(sizes) + axis] = position // prod(sizes[axis + 1 :]) % size
            count[0] = count[0] + 1

    return _extern("nonzero", [mask], [((prod(sizes), len(sizes)), _INDEX), ((1,), _INDEX)], write)


def non_max_suppression(
    boxes: te.Tensor,
    scores: te.Tensor,
    most: te.Tensor,
    overlap: te.Tensor,
    lowest: te.Tensor,
    is_centred: bool,
    has_lowest: bool,
    room: Index,
) -> list[te.Tensor]:
    """Each kept box's image, class and position, in the first rows of a table, and their count.

    `room` is the most that one class of one image can keep.
    """
    images, classes, length = map(_index, scores.shape)

    def write(*buffers: Any) -> None:
        corners, score, limit, largest_overlap, threshold, rows, count = buffers
        positions = T.buffer_proxy(T.alloc_buffer((tirx.Max(length, _index(1)),), _INDEX))
        count[0] = _index(0)
        with T.serial(_index(0), images * classes) as group:

            def box(position: Expr) -> list[tuple[Expr, Expr]]:
                return _spans(corners, (group // classes * length + position) * 4, is_centred)

            size, first = Register(_index(0)), held(count[0])
            with T.serial(_index(0), length) as position:
                positions[size.get()] = position
                is_in = score[group * length + position] > threshold[0] if has_lowest else 1
                size.set(size.get() + _index(is_in))
            heap = _Heap(
                positions, size.get(), lambda position: score[group * length + position], True
            )
            with T.While(tirx.all(heap.size.get() > 0, count[0] - first < limit[0])):
                best, kept = heap.pop(), Register(first)
                candidate = box(best)
                with T.While(kept.get() < count[0]):
                    covers = _overlaps(candidate, box(rows[kept.get() * 3 + 2]), largest_overlap[0])
                    kept.set(tirx.Select(covers, count[0], kept.get()) + 1)
                with when(tirx.EQ(kept.get(), count[0])):
                    for column, value in enumerate((group // classes, group % classes, best)):
                        rows[count[0] * 3 + column] = value
                    count[0] = count[0] + 1

    outputs = [((images * classes * room, 3), _INDEX), ((1,), _INDEX)]
    return _extern("non_max_suppression", [boxes, scores, most, overlap, lowest], outputs, write)


def _spans(numbers: Any, start: Expr, is_centred: bool) -> list[tuple[Expr, Expr]]:
    """A box's lower and upper edge on each axis."""
    pairs = [(numbers[start + axis], numbers[start + axis + 2]) for axis in (0, 1)]
    if is_centred:
        return [(held(middle - size * 0.5), held(middle + size * 0.5)) for middle, size in pairs]
    return [(held(tirx.Min(*pair)), held(tirx.Max(*pair))) for pair in pairs]


def _overlaps(one: list[tuple[Expr, Expr]], other: list[tuple[Expr, Expr]], limit: Expr) -> Expr:
    """Whether their intersection over their union passes the limit."""
    height, width = (
        held(tirx.Min(a[1], b[1]) - tirx.Max(a[0], b[0])) for a, b in zip(one, other, strict=True)
    )
    first, second = ((y[1] - y[0]) * (x[1] - x[0]) for y, x in (one, other))
    shared = held(height * width)
    return tirx.all(height > 0, width > 0, shared / (first + second - shared) > limit)
