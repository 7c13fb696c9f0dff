"""The one-dimensional Winograd transforms, with whole coefficients."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm.ir import Expr

from bitsweep.compiler.backends import vectors as V

_Line = Callable[[Sequence[Expr]], list[Expr]]


def _times(factor: int, value: Expr) -> Expr:
    return value * V.splat(factor, *V.element_and_lanes(value))


def _inputs_2(d: Sequence[Expr]) -> list[Expr]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _weights_2(g: Sequence[Expr]) -> list[Expr]:
    ends = V.held(g[0] + g[2])
    return [g[0], ends + g[1], ends - g[1], g[2]]


def _outputs_2(s: Sequence[Expr]) -> list[Expr]:
    return [_times(2, s[0]) + (s[1] + s[2]), (s[1] - s[2]) - _times(2, s[3])]


def _inputs_4(d: Sequence[Expr]) -> list[Expr]:
    a, b = V.held(d[4] - _times(4, d[2])), V.held(d[3] - _times(4, d[1]))
    c, e = V.held(d[4] - d[2]), V.held(d[3] - d[1])
    first, last = _times(4, d[0] - d[2]) + c, (d[5] - d[3]) - _times(4, e)
    return [first, a + b, a - b, _times(2, e) + c, c - _times(2, e), last]


def _weights_4(g: Sequence[Expr]) -> list[Expr]:
    ends, far, middle = (V.held(v) for v in (g[0] + g[2], _times(4, g[2]) + g[0], g[1] + g[1]))
    return [g[0], ends + g[1], ends - g[1], far + middle, far - middle, g[2]]


def _outputs_4(s: Sequence[Expr]) -> list[Expr]:
    a, b = V.held(_times(4, s[1] + s[2])), V.held(_times(4, s[1] - s[2]))
    c, e = V.held(s[3] + s[4]), V.held(s[3] - s[4])
    last = _times(8, _times(3, s[5]) + e) - b
    return [_times(6, s[0]) + (c - a), _times(2, e) - b, _times(4, c) - a, last]


@dataclass(frozen=True, eq=False)
class Transform:
    """Applied along both axes, these give `factor` times the true sum."""

    inputs: _Line
    weights: _Line
    outputs: _Line
    weight_matrix: np.ndarray
    factor: int

    @property
    def shift(self) -> int:
        """The power of two in `factor`: the bits that an integer sum must leave free."""
        return (self.factor & -self.factor).bit_length() - 1


_MATRIX_2 = np.array([[1, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 1]])
_MATRIX_4 = np.array([[1, 0, 0], [1, 1, 1], [1, -1, 1], [1, 2, 4], [1, -2, 4], [0, 0, 1]])

TRANSFORMS = {
    2: Transform(_inputs_2, _weights_2, _outputs_2, _MATRIX_2, 2**2),
    4: Transform(_inputs_4, _weights_4, _outputs_4, _MATRIX_4, 24**2),
}


def both_axes(
    line: _Line, side: int, read: Callable[[int, int], Expr]
) -> Iterator[tuple[int, int, Expr]]:
    """Transform the columns, then the rows, of a square; yield each row, column and value."""
    columns = [
        [V.held(value) for value in line([V.held(read(i, j)) for i in range(side)])]
        for j in range(side)
    ]
    for i, row in enumerate(zip(*columns, strict=True)):
        for j, value in enumerate(line(row)):
            yield i, j, value
