"""A layer's weights in a narrower type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from bitsweep.formats import NumberFormat
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.methods.grid import place_grid
from bitsweep.quantize.methods.nearest import Grid, Nearest
from bitsweep.quantize.methods.pair_limit import scale_for_pairs
from bitsweep.quantize.settings import Weights
from bitsweep.support.errors import BitsweepError

_WEIGHTS_AT_ONCE, _CACHED_WEIGHTS = 2**24, 2**16


@dataclass(frozen=True, eq=False)
class QuantizedWeights:
    """`values` are [output][tap][input], in the type that the file holds.

    `scale` and `zero` broadcast to them, except that their last axis counts groups of inputs if
    there is a `group_size`. Half floats have neither.
    """

    values: np.ndarray
    scale: np.ndarray | None = None
    zero: np.ndarray | None = None
    group_size: int = 0

    def spread(self, parameter: np.ndarray | None, default: float) -> np.ndarray:
        if parameter is not None and self.group_size:
            return parameter.repeat(self.group_size, axis=-1)[..., : self.values.shape[2]]
        return np.broadcast_to(
            np.float32(default) if parameter is None else parameter, self.values.shape
        )

    def only(self, outputs: np.ndarray) -> QuantizedWeights:
        scale, zero = (
            x if x is None or len(x) == 1 else x[outputs] for x in (self.scale, self.zero)
        )
        return QuantizedWeights(self.values[outputs], scale, zero, self.group_size)

    @staticmethod
    def joined(parts: Sequence[QuantizedWeights]) -> QuantizedWeights:
        """Of neighbouring outputs."""
        columns: Any = zip(*((x.values, x.scale, x.zero) for x in parts), strict=True)
        values, scale, zero = (None if x[0] is None else np.concatenate(x) for x in columns)
        return QuantizedWeights(np.asarray(values), scale, zero, parts[0].group_size)

    def real(self) -> np.ndarray:
        return (self.values.astype(np.float32) - self.spread(self.zero, 0)) * self.spread(
            self.scale, 1
        )


def row_slices(layer: Layer, how: Weights, method: Nearest) -> list[slice]:
    """Outputs that can be rounded apart. Rounding takes many times the memory of its weights.

    A method that goes column by column wants long columns. Any other stays in the cache.
    """
    if not how.per_channel or layer.groups > 1:
        return [slice(None)]
    weights = _WEIGHTS_AT_ONCE if method.needs_covariance else _CACHED_WEIGHTS
    step = max(weights // layer.columns, 1)
    return [slice(first, first + step) for first in range(0, layer.outputs, step)]


def quantize_matrix(
    matrix: np.ndarray,
    smallest_scale: np.ndarray | float,
    how: Weights,
    method: Nearest | None = None,
) -> QuantizedWeights:
    """`matrix` is [output][tap][input], and `smallest_scale` bounds each output's scale."""
    matrix, method = matrix.astype(np.float32), method or Nearest()
    if not how.number_format.is_integer:
        return _as_floats(matrix, how.number_format, how.per_channel)
    grid, importance = Grid.of(how.bits, how.symmetric), method.importance(matrix[0].size)
    importance = importance.repeat(len(matrix) // len(importance), axis=0).reshape(matrix.shape)
    floor = np.broadcast_to(np.reshape(smallest_scale, (-1, 1, 1)), (len(matrix), 1, 1))
    narrow = QuantizedWeights(
        matrix, *_parameters(matrix, importance, floor, how), how.group_size or 0
    )
    has_limit = how.pair_limit and how.bits == 8 and how.symmetric and not how.group_size
    if has_limit and how.scale is None:
        narrow = replace(
            narrow, scale=scale_for_pairs(matrix, narrow.spread(narrow.scale, 1), how.per_channel)
        )
    scale, zero = narrow.spread(narrow.scale, 1), narrow.spread(narrow.zero, 0)
    integers = method.round(matrix, scale, zero, grid, has_limit)
    return replace(narrow, values=integers.astype(how.number_format.weights))


def _as_floats(
    matrix: np.ndarray, number_format: NumberFormat, per_channel: bool
) -> QuantizedWeights:
    dtype = number_format.weights
    top = float(ml_dtypes.finfo(dtype).max)
    if not number_format.is_scaled:
        if abs(matrix).max() > top:
            raise BitsweepError(f"Some weights are too large for {number_format.name}. Use bf16.")
        return QuantizedWeights(matrix.astype(dtype))
    largest = abs(matrix).max(axis=(1, 2) if per_channel else None, keepdims=True)
    scale = np.maximum(largest / top, np.finfo(np.float32).tiny)
    return QuantizedWeights(np.clip(matrix / scale, -top, top).astype(dtype), scale)


def _parameters(
    matrix: np.ndarray, importance: np.ndarray, floor: np.ndarray, how: Weights
) -> tuple[np.ndarray, np.ndarray]:
    """Cut the weights into the cells that share a scale, and place a grid on each."""
    shape = (len(matrix), 1, 1) if how.per_channel else (1, 1, 1)
    if how.group_size:
        padding = (0, 0), (0, 0), (0, -matrix.shape[2] % how.group_size)
        matrix, importance = np.pad(matrix, padding), np.pad(importance, padding)
        shape = (*matrix.shape[:2], matrix.shape[2] // how.group_size)
    floors = np.broadcast_to(floor if how.per_channel else floor.max(), shape).reshape(-1, 1)
    cells, weighing = (array.reshape(len(floors), -1) for array in (matrix, importance))
    scale, zero = place_grid(cells, weighing, floors, how)
    return scale.reshape(shape), zero.reshape(shape)
