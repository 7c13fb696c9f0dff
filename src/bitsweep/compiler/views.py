"""Looks through transposes, slices and scalings, so that a kernel can read their input in place."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

import numpy as np
from tvm import tirx
from tvm.ir import Call, Expr

from bitsweep.compiler.constants import RESHAPES, scalar
from bitsweep.compiler.graph import Graph, op_name, shape_of
from bitsweep.compiler.kernels.layout import Layout, block_size
from bitsweep.compiler.kernels.spec import View


@dataclass(frozen=True, eq=False)
class Origin:
    """A tensor as `gain` times a part of `tensor`, which is stored as rows.

    `places` is a NumPy view with one byte for each element. Only its strides and address count.
    """

    tensor: Expr
    layout: Layout
    places: np.ndarray
    start: int
    gain: float = 1.0

    @staticmethod
    def whole(tensor: Expr) -> Origin:
        *leading, last = shape_of(tensor) or ()
        places = np.empty((*leading, last + -last % block_size()), np.uint8)[..., :last]
        return Origin(
            tensor,
            Layout(prod(leading), last, 1, 1, block=block_size()),
            places,
            places.ctypes.data,
        )

    def view(self, batch: tuple[int, ...]) -> View:
        """Its matrices, repeated to fill these leading axes."""
        places = np.broadcast_to(self.places, (*batch, *self.places.shape[-2:]))
        return View(places.ctypes.data - self.start, places.strides)


def origin_of(graph: Graph, tensor: Expr) -> Origin:
    call = graph.value(tensor)
    name = op_name(call)
    if name not in (*RESHAPES, "permute_dims", "strided_slice", "multiply"):
        return Origin.whole(tensor)
    if not shape_of(call.args[0]):
        return Origin.whole(tensor)
    inner = origin_of(graph, call.args[0])
    if name == "multiply":
        factor = scalar(graph, call.args[1])
        if factor and np.isfinite(factor) and shape_of(call) == inner.places.shape:
            return replace(inner, gain=inner.gain * factor)
    elif (places := _moved(graph, call, inner.places)) is not None:
        return replace(inner, places=places)
    return Origin.whole(tensor)


def _moved(graph: Graph, call: Call, places: np.ndarray) -> np.ndarray | None:
    if op_name(call) == "permute_dims":
        return places.transpose(call.attrs.axes and [int(axis) for axis in call.attrs.axes])
    if op_name(call) in RESHAPES:
        # NumPy copies where no strides can describe the new shape.
        moved = places.reshape(shape_of(call) or ())
        return moved if np.may_share_memory(moved, places) else None
    fields = [list(graph.value(argument).fields) for argument in call.args[1:]]
    if not all(isinstance(value, tirx.IntImm) for field in fields for value in field):
        return None
    slices = [slice(None)] * places.ndim
    for axis, *bounds in zip(*fields, strict=True):
        slices[int(axis)] = slice(*map(int, bounds))
    moved = places[tuple(slices)]
    return moved if moved.shape == shape_of(call) else None
