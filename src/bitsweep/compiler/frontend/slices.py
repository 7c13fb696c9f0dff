"""ONNX's Slice with fixed bounds, on axes of any size. TVM's assumes that they lie inside."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm import relax, te, tirx
from tvm.ir import Expr
from tvm.sym import Analyzer

FAR = 2**31 - 1
"""Exporters write this, or more, for the end of an axis."""


@dataclass(frozen=True)
class Bounds:
    first: int
    end: int
    step: int

    def start(self, size: Expr) -> Expr:
        return self._clamped(self.first, size, 0)

    def count(self, size: Expr) -> Expr:
        start, stop = self.start(size), self._clamped(self.end, size, -int(self.step < 0))
        distance = tirx.max(start - stop if self.step < 0 else stop - start, _wide(0))
        return Analyzer().simplify((distance + (abs(self.step) - 1)) // abs(self.step))

    def _clamped(self, index: int, size: Expr, lowest: int) -> Expr:
        highest = size - int(self.step < 0)
        if index >= FAR:
            return highest
        index = size + max(index, -FAR) if index < 0 else _wide(index)
        return tirx.min(tirx.max(index, _wide(lowest)), highest)


def cut_axes(inputs: Sequence[Expr]) -> dict[int, Bounds]:
    """Of a Slice whose bounds are constants: the axes that it does not keep whole."""
    firsts, ends, axes, steps = (_numbers(inputs[index]) for index in range(1, 5))
    rows = zip(axes or range(len(firsts)), firsts, ends, steps or [1] * len(firsts), strict=True)
    return {
        axis % inputs[0].ty.ndim: Bounds(first, end, max(-FAR, min(step, FAR)))
        for axis, first, end, step in rows
        if first != 0 or end < FAR or step != 1
    }


def counts_of(builder: relax.BlockBuilder, data: Expr, cut: Mapping[int, Bounds]) -> Expr:
    """The size that each axis is cut to, as a vector."""

    def counts(source: te.Tensor) -> te.Tensor:
        def count(row: Expr) -> Expr:
            result = _wide(0)
            for index, (axis, bounds) in enumerate(cut.items()):
                result = tirx.Select(row == index, bounds.count(source.shape[axis]), result)
            return result

        return te.compute([_wide(len(cut))], count, "counts")

    return builder.emit_te(counts, data)


def sliced(
    builder: relax.BlockBuilder, data: Expr, cut: Mapping[int, Bounds], counts: Sequence[Expr]
) -> Expr:
    def part(source: te.Tensor, *counts: Expr) -> te.Tensor:
        sizes = dict(enumerate(source.shape)) | dict(zip(cut, counts, strict=True))

        def element(*position: Expr) -> Expr:
            indices = list(position)
            for axis, bounds in cut.items():
                indices[axis] = bounds.start(source.shape[axis]) + bounds.step * position[axis]
            return source[tuple(indices)]

        return te.compute(list(sizes.values()), element, "slice")

    return builder.emit_te(part, data, *counts)


def _numbers(constant: Expr | None) -> list[int]:
    return [] if constant is None else list(constant.value.numpy().tolist())


def _wide(number: int) -> Expr:
    return tirx.const(number, "int64")
