"""What an algorithm asks of a microkernel: one tile of a matrix product, from start to end.

    tile[row][column] = starts[row][column] + sum(x[row][k] * w[k][column] for each k of each run)

The algorithm says where the operands lie. The microkernel holds the sums wherever it likes, in
vector registers or in a matrix unit, and writes the loop over each run.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from tvm.ir import Expr
from tvm.tirx import Buffer

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.algorithm import Multiplier

Tile = list[list[V.Register]]
"""Sums, by row and then by vector of columns."""
Offsets = tuple[Sequence[V.Index], V.Index]
"""Where one step's activations start in each row, and where its weights do."""


class Run(NamedTuple):
    """A part of the reduction, whose `steps` lie evenly spaced.

    A step has `depth` neighbouring activations in each row, and its weights are [column][depth].
    """

    steps: V.Index
    offsets: Callable[[V.Index], Offsets]


@dataclass(frozen=True)
class Microkernel(Multiplier, ABC):
    """Its columns come in vectors of `lanes`. A function that uses it first calls `declare`."""

    lanes: int
    depth: int
    declare: Callable[[], None] = field(default=lambda: None, kw_only=True)

    gathers_rows: ClassVar[bool] = True
    """Whether a tile's rows may lie anywhere. If not, they are evenly spaced."""

    @abstractmethod
    def tile_rows(self, vectors: int, registers: int) -> Iterable[int]:
        """The heights that a tile of so many vectors may have."""

    @abstractmethod
    def step_time(self, rows: int, vectors: int) -> float:
        """In the cost model's unit."""

    @abstractmethod
    def multiply(
        self, starts: Sequence[Sequence[Expr]], x: Buffer, w: Buffer, runs: Iterable[Run]
    ) -> Tile:
        """`runs` is read once. It may open loops around a run, as over a window's taps."""

    def spills_unrolled(self, has_scattered_rows: bool) -> bool:
        """Whether a run's length must be hidden from LLVM, which would unroll its loop."""
        return False
