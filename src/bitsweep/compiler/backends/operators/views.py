"""Looks through transposes, slices and scalings, so that a kernel can read their input in place."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from tvm.ir import Expr

from bitsweep.compiler.backends.patterns import as_rows
from bitsweep.compiler.ir.constants import scalar
from bitsweep.compiler.ir.graph import Graph, op_name, shape_of
from bitsweep.compiler.ir.layout import Layout
from bitsweep.compiler.ir.moves import is_move, moved


@dataclass(frozen=True)
class View:
    """Where the elements of a batch of matrices lie in a stored tensor."""

    offset: int
    strides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Origin:
    """A tensor as `gain` times a part of `tensor`, which is stored as rows.

    `positions` is a NumPy view with one byte for each element. Only its strides and address count.
    """

    tensor: Expr
    layout: Layout
    positions: np.ndarray
    start: int
    gain: float = 1.0

    @staticmethod
    def whole(tensor: Expr, block: int) -> Origin:
        *leading, last = shape_of(tensor) or ()
        positions = np.empty((*leading, last + -last % block), np.uint8)[..., :last]
        return Origin(tensor, as_rows(tensor, block)[0], positions, positions.ctypes.data)

    def view(self, batch: tuple[int, ...]) -> View:
        """Its matrices, repeated to fill these leading axes."""
        positions = np.broadcast_to(self.positions, (*batch, *self.positions.shape[-2:]))
        return View(positions.ctypes.data - self.start, positions.strides)


def origin_of(graph: Graph, tensor: Expr, block: int) -> Origin:
    call = graph.value(tensor)
    name = op_name(call)
    if not (is_move(graph, call) or (name == "multiply" and shape_of(call.args[0]))):
        return Origin.whole(tensor, block)
    inner = origin_of(graph, call.args[0], block)
    if name == "multiply":
        factor = scalar(graph, call.args[1])
        if factor and np.isfinite(factor) and shape_of(call) == inner.positions.shape:
            return replace(inner, gain=inner.gain * factor)
    # NumPy copies where no strides can describe the result.
    elif np.may_share_memory(positions := moved(graph, call, inner.positions), inner.positions):
        return replace(inner, positions=positions)
    return Origin.whole(tensor, block)
