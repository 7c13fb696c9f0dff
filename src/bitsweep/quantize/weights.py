"""A layer's weights in a narrower type."""

from __future__ import annotations

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from bitsweep.errors import BitsweepError
from bitsweep.quantize.compensation import Compensation
from bitsweep.quantize.grid import Grid, place_grid
from bitsweep.settings import Numbers, Weights

_LARGEST_PAIR = 128
_SCALES_TRIED = 6


@dataclass(frozen=True, eq=False)
class NarrowRows:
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
            return parameter[..., np.arange(self.values.shape[2]) // self.group_size]
        return np.broadcast_to(
            np.float32(default) if parameter is None else parameter, self.values.shape
        )

    def only(self, outputs: np.ndarray) -> NarrowRows:
        """Of rows that each have a scale of their own."""
        scale, zero = (None if each is None else each[outputs] for each in (self.scale, self.zero))
        return NarrowRows(self.values[outputs], scale, zero, self.group_size)

    def real(self) -> np.ndarray:
        return (self.values.astype(np.float32) - self.spread(self.zero, 0)) * self.spread(
            self.scale, 1
        )


def half_type(how: Numbers) -> type:
    return ml_dtypes.bfloat16 if how.format == "bfloat" else np.float16


def quantize_rows(
    rows: np.ndarray,
    smallest_scale: np.ndarray | float,
    how: Weights,
    compensation: Compensation | None = None,
) -> NarrowRows:
    """`rows` are [output][tap][input], and `smallest_scale` bounds each output's scale."""
    rows = rows.astype(np.float32)
    if how.format != "integer":
        return _as_floats(rows, how)
    grid, importance = Grid.of(how), np.ones((1, rows[0].size), np.float32)
    if compensation:
        importance = compensation.importance / compensation.importance.mean(axis=1, keepdims=True)
    importance = importance.repeat(len(rows) // len(importance), axis=0).reshape(rows.shape)
    floor = np.broadcast_to(np.reshape(smallest_scale, (-1, 1, 1)), (len(rows), 1, 1))
    narrow = NarrowRows(rows, *_parameters(rows, importance, floor, how), how.group_size or 0)
    has_limit = how.pair_limit and how.bits == 8 and how.symmetric and not how.group_size
    if has_limit and how.scale is None:
        narrow = replace(narrow, scale=_scale_for_pairs(rows, narrow.spread(narrow.scale, 1), how))
    scale, zero = narrow.spread(narrow.scale, 1), narrow.spread(narrow.zero, 0)
    if compensation:
        integers = _compensated(rows, scale, zero, grid, has_limit, compensation)
    else:
        integers = _round_pairs(rows / scale) if has_limit else grid.nearest(rows / scale + zero)
    dtype = ml_dtypes.int4 if how.bits <= 4 else np.int8 if how.bits <= 8 else np.int16
    return replace(narrow, values=integers.astype(dtype))


def _as_floats(rows: np.ndarray, how: Weights) -> NarrowRows:
    if how.bits == 16:
        if abs(rows).max() > float(ml_dtypes.finfo(half_type(how)).max):
            raise BitsweepError("Some weights are too large for float16. Use bf16.")
        return NarrowRows(rows.astype(half_type(how)))
    dtype = ml_dtypes.float8_e4m3fn
    top = float(ml_dtypes.finfo(dtype).max)
    largest = abs(rows).max(axis=(1, 2) if how.per_channel else None, keepdims=True)
    scale = np.maximum(largest / top, np.finfo(np.float32).tiny)
    return NarrowRows(np.clip(rows / scale, -top, top).astype(dtype), scale)


def _parameters(
    rows: np.ndarray, importance: np.ndarray, floor: np.ndarray, how: Weights
) -> tuple[np.ndarray, np.ndarray]:
    """Cut the weights into the cells that share a scale, and place a grid on each."""
    shape = (len(rows), 1, 1) if how.per_channel else (1, 1, 1)
    if how.group_size:
        padding = (0, 0), (0, 0), (0, -rows.shape[2] % how.group_size)
        rows, importance = np.pad(rows, padding), np.pad(importance, padding)
        shape = (*rows.shape[:2], rows.shape[2] // how.group_size)
    floors = np.broadcast_to(floor if how.per_channel else floor.max(), shape).reshape(-1, 1)
    cells, weighing = (each.reshape(len(floors), -1) for each in (rows, importance))
    scale, zero = place_grid(cells, weighing, floors, how)
    return scale.reshape(shape), zero.reshape(shape)


def _compensated(
    rows: np.ndarray,
    scale: np.ndarray,
    zero: np.ndarray,
    grid: Grid,
    has_limit: bool,
    compensation: Compensation,
) -> np.ndarray:
    groups, inputs = np.arange(len(compensation.importance)), rows.shape[2]
    shape = len(groups), -1, rows[0].size
    scales, zeros = (each.reshape(shape) for each in (scale, zero))
    integers = np.zeros(scales.shape, np.float32)

    def rounder(column: np.ndarray, values: np.ndarray) -> np.ndarray:
        step, origin = scales[groups, :, column], zeros[groups, :, column]
        whole = grid.nearest(values / step + origin)
        if has_limit:
            # A partner that is not yet rounded, or an odd last input's own place, holds zero.
            partner = column - column % inputs + np.minimum(column % inputs ^ 1, inputs - 1)
            other = integers[groups, :, partner]
            whole = np.clip(whole, -_LARGEST_PAIR - other, _LARGEST_PAIR - other)
        integers[groups, :, column] = whole
        return (whole - origin) * step

    compensation.round(rows.reshape(shape), rounder)
    return integers.reshape(rows.shape)


def _pairs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    even = np.pad(rows, ((0, 0), (0, 0), (0, rows.shape[2] % 2)))
    return np.ascontiguousarray(even[..., 0::2]), np.ascontiguousarray(even[..., 1::2])


def _scale_for_pairs(rows: np.ndarray, finest: np.ndarray, how: Weights) -> np.ndarray:
    """A coarser scale cuts fewer pairs down, but rounds all the rest worse."""
    axes = (1, 2) if how.per_channel else (0, 1, 2)
    first, second = _pairs(rows)
    finest = finest[: len(rows) if how.per_channel else 1, :1, :1]
    safe = np.maximum(abs(first + second).max(axes, keepdims=True) / _LARGEST_PAIR, finest)
    scales = np.linspace(finest, safe, _SCALES_TRIED, dtype=np.float32)

    def error(scale: np.ndarray) -> np.ndarray:
        a, b = _within_limit(first / scale, second / scale)
        return (np.square(a * scale - first) + np.square(b * scale - second)).sum(
            axes, keepdims=True
        )

    best = np.argmin([error(scale) for scale in scales], axis=0)
    return np.take_along_axis(scales, best[None], axis=0)[0]


def _round_pairs(values: np.ndarray) -> np.ndarray:
    """Inputs 2i and 2i + 1 never sum past 128 in size.

    x86 without VNNI adds two such products into a saturating int16, and is then exact.
    """
    joined = np.stack(_within_limit(*_pairs(values)), axis=-1)
    return joined.reshape(*values.shape[:2], -1)[..., : values.shape[2]]


def _within_limit(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first, second = (
        np.clip(each, 1 - _LARGEST_PAIR, _LARGEST_PAIR - 1) for each in (first, second)
    )
    total = first + second
    excess = total - np.clip(total, -_LARGEST_PAIR, _LARGEST_PAIR)
    rounded = np.rint(first - excess / 2)
    return rounded, np.clip(np.rint(second), -_LARGEST_PAIR - rounded, _LARGEST_PAIR - rounded)
