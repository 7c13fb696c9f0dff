"""The scale and zero point that place a grid of integers on a layer's weights."""

import numpy as np

from bitsweep.quantize.activations.clipping import Histogram, choose_range
from bitsweep.quantize.methods.nearest import Grid
from bitsweep.quantize.settings import Weights

_SMALLEST_SCALE = 1e-12
_DEEPEST_CLIP = {1: 0.06, 2: 0.15, 3: 0.25, 4: 0.4}
"""By width, the smallest part of the full range that can have the least error."""
_CACHED_VALUES = 2**16


def place_grid(
    cells: np.ndarray, importance: np.ndarray, floor: np.ndarray, how: Weights
) -> tuple[np.ndarray, np.ndarray]:
    """A scale of at least `floor`, and a zero point, for each row of `cells`.

    `importance` weighs each value's squared error.
    """
    rows = max(_CACHED_VALUES // cells.shape[1], 1)
    parts = (slice(start, start + rows) for start in range(0, len(cells), rows))
    # NumPy is fast only along a long axis, so short rows are laid out by column.
    laid_out = np.asfortranarray if cells.shape[1] < rows else np.asarray
    placed = [
        _place(laid_out(cells[part]), laid_out(importance[part]), floor[part], how)
        for part in parts
    ]
    scale, zero = (np.concatenate(column) for column in zip(*placed, strict=True))
    return scale, zero


def _place(
    cells: np.ndarray, importance: np.ndarray, floor: np.ndarray, how: Weights
) -> tuple[np.ndarray, np.ndarray]:
    if how.signed_scales:
        # The grid has one more step below zero, which then goes to the largest weight.
        signs = np.where(cells.max(axis=1) > -cells.min(axis=1), -1, 1).astype(np.float32)[:, None]
        unsigned = how.model_copy(update={"signed_scales": False})
        scale, zero = _place(cells * signs, importance, floor, unsigned)
        return scale * signs, zero
    grid = Grid.of(how.bits, how.symmetric)
    low, high = _limits(cells, how)

    def covering(fraction: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        span = (high - low) / (grid.high - grid.low)
        exact = np.maximum(low / grid.low, high / grid.high) if how.symmetric else span
        scale = np.maximum(how.scale or fraction * exact, np.maximum(floor, _SMALLEST_SCALE))
        scale = scale.astype(np.float32)
        if how.group_size:
            limits = np.finfo(np.float16)
            scale = np.clip(scale, limits.smallest_subnormal, limits.max).astype(np.float16)
        scale = scale.astype(np.float32)
        if how.symmetric:
            return scale, np.zeros_like(scale)
        return scale, grid.nearest(grid.low - fraction * low / scale).astype(np.float32)

    if how.range != "mse":
        return covering(1)
    deepest = _DEEPEST_CLIP.get(how.bits)
    fractions = np.geomspace(1, deepest, 20) if deepest else np.linspace(1, 0.8, 5)
    scales, zeros = covering(fractions[:, None, None])
    errors = [
        _squared_error(cells, importance, scale, None if how.symmetric else zero, grid)
        for scale, zero in zip(scales, zeros, strict=True)
    ]
    best = np.argmin(errors, axis=0), np.arange(len(cells))
    return scales[best], zeros[best]


def _squared_error(
    cells: np.ndarray,
    importance: np.ndarray,
    scale: np.ndarray,
    zero: np.ndarray | None,
    grid: Grid,
) -> np.ndarray:
    steps = cells / scale
    if zero is not None:
        steps += zero
    steps -= grid.nearest(steps)
    weighted = np.einsum("ij,ij->i", np.square(steps, out=steps), importance)
    return np.asarray(weighted * np.square(scale[:, 0], dtype=float))


def _limits(cells: np.ndarray, how: Weights) -> tuple[np.ndarray, np.ndarray]:
    if how.range == "percentile":
        low, high = np.percentile(cells, [100 - how.percentile, how.percentile], axis=1)
    elif how.range == "entropy":
        low, high = np.transpose([choose_range(Histogram().add(cell), how) for cell in cells])
    else:
        low, high = cells.min(axis=1), cells.max(axis=1)
    return np.minimum(low, 0)[:, None], np.maximum(high, 0)[:, None]
