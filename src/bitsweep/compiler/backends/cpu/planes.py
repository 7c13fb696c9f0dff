"""Moves a row of pixels between a block of channels and their planes, through the registers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, plain_offset, tile_start
from bitsweep.compiler.ir.layout import Layout

SQUARE = 8
"""So many channels of so many pixels are transposed in registers."""


def has_squares(layout: Layout) -> bool:
    return min(layout.width, layout.block) >= SQUARE


def transposed(rows: list[Expr]) -> list[Expr]:
    """A square of vectors. Each round swaps one bit of the row's number with one of the lane's."""
    size = len(rows)
    rows = list(map(V.held, rows))
    for bit in (2**power for power in range(size.bit_length() - 1)):
        for first in (row for row in range(size) if not row & bit):
            pair = [rows[first], rows[first + bit]]
            low = [lane - bit + size if lane & bit else lane for lane in range(size)]
            rows[first] = V.held(tirx.Shuffle(pair, low))
            rows[first + bit] = V.held(tirx.Shuffle(pair, [lane + bit for lane in low]))
    return rows


@contextmanager
def squares(layout: Layout) -> Iterator[tuple[V.Index, V.Index]]:
    """Loops over a row of a block, and gives the first lane and the first x of each square."""
    with T.serial(layout.block // SQUARE) as part, T.serial(-(-layout.width // SQUARE)) as run:
        yield part * SQUARE, tile_start(run, SQUARE, layout.width)


def write_planes(
    layout: Layout,
    block: V.Index,
    row: Pixel,
    read: Callable[[V.Index, V.Index], Expr],
    write: Callable[[V.Index, Expr], None],
) -> None:
    """`read` gives a square's lanes of a pixel, by its x and the first of those."""
    with squares(layout) as (lane, x):
        pixel, first = Pixel(row.image, row.y, x), T.Bind(block * layout.block + lane)
        with V.when(first < layout.channels):
            for i, value in enumerate(transposed([read(x + i, lane) for i in range(SQUARE)])):
                with V.when(first + i < layout.channels):
                    write(plain_offset(layout, first + i, pixel), value)
