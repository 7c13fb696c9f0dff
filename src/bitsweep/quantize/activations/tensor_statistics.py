"""What calibration keeps of an activation: each channel's extremes, and a sample of its values.

A scale for each channel applies to both afterwards, so one pass serves every precision.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil, prod

import numpy as np

from bitsweep.quantize.activations.clipping import Histogram, upper_bits
from bitsweep.quantize.sampling import spread_draw

_SAMPLED_VALUES = 2**18
_MOST_GROUPS = 256
"""Of batches. Those of a group share their extremes and sample, which bounds the memory."""


@dataclass(frozen=True, eq=False)
class TensorStatistics:
    """`shape` is that of one batch, or empty if that changes. Its channels lie along `axis`.

    `peaks` are [group of batches][side][channel]: the sizes of the lowest and the highest value.
    `sample` is [channel][draw], as the values' upper bits. A draw stands for `weights` values.
    """

    shape: tuple[int, ...]
    axis: int
    peaks: np.ndarray
    sample: np.ndarray
    weights: np.ndarray

    @cached_property
    def extremes(self) -> np.ndarray:
        """[side][channel]"""
        return np.asarray(self.peaks.max(axis=0), float)

    @cached_property
    def runners_up(self) -> np.ndarray:
        """The extremes without the batch that set them: how far an unseen input may overshoot."""
        if len(self.peaks) < 2:
            return np.zeros_like(self.extremes)
        return np.partition(self.peaks, -2, axis=0)[-2].astype(float)

    @property
    def count(self) -> float:
        """Of one channel's values."""
        return float(self.weights.sum())

    @property
    def largest(self) -> float:
        return float(self.extremes.max(initial=0))

    @property
    def is_mask(self) -> bool:
        """Minus infinity is how a mask is written."""
        return self.largest == np.inf

    @property
    def has_channels(self) -> bool:
        """Whether they can take a scale each."""
        fits_squared = self.largest < np.sqrt(np.finfo(np.float32).max)
        return len(self.shape) >= 2 and prod(self.shape) > 0 and bool(fits_squared)

    def variance(self) -> np.ndarray:
        return np.asarray(self._values().var(axis=1), float)

    def spread(self, figures: np.ndarray) -> np.ndarray:
        """A figure for each channel, shaped to broadcast to the tensor."""
        return figures.reshape(-1, *[1] * (len(self.shape) - 1 - self.axis))

    def divided(self, channel_scale: np.ndarray) -> TensorStatistics:
        scale = channel_scale.ravel().astype(np.float32)
        sample = upper_bits(self._values() / scale[:, None])
        return replace(self, peaks=self.peaks / scale, sample=sample)

    def histogram(self) -> Histogram:
        """A sample may miss rare values, but no tail holds fewer than the peaks that lie in it."""
        signed = self.peaks * np.array([[-1], [1]], np.float32)
        peaks = Histogram().add(signed)
        weights = np.broadcast_to(self.weights, self.sample.shape).ravel()
        sampled = np.bincount(self.sample.ravel(), weights, len(peaks.counts))
        # For each sign, the bins rise in size.
        tails = [
            counts.reshape(2, -1)[:, ::-1].cumsum(axis=1) for counts in (peaks.counts, sampled)
        ]
        counts = np.diff(np.maximum(*tails), prepend=0)[:, ::-1]
        return replace(peaks, counts=counts.ravel())

    def _values(self) -> np.ndarray:
        return (self.sample.astype(np.uint32) << 16).view(np.float32)


class RunningStatistics:
    """Without an `axis`, the channels are those of an image, or else the last axis."""

    def __init__(self, axis: int | None, batches: int) -> None:
        self._axis, self._group_size = axis, ceil(batches / _MOST_GROUPS)
        self._groups = ceil(batches / self._group_size)
        self._parts: list[TensorStatistics] = []
        self._shapes: set[tuple[int, ...]] = set()

    def of_batch(self, values: np.ndarray, batch: int) -> TensorStatistics:
        """It changes nothing, so several threads may call it."""
        shape = values.shape or (1,)
        axis = (self._axis or (1 if len(shape) == 4 else -1)) % len(shape)
        outer, channels, inner = prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])
        cube = values.reshape(outer, channels, inner)
        peaks = np.empty((1, 2, channels), np.float32)
        peaks[0, 0], peaks[0, 1] = -cube.min((0, 2), initial=0), cube.max((0, 2), initial=0)
        draws = min(ceil(_SAMPLED_VALUES / self._groups / max(channels, 1)), outer * inner)
        if batch % self._group_size:
            draws = 0
        sample = upper_bits(cube.take(_drawn(cube.shape, draws, batch)))
        weights = np.full(draws, self._group_size * outer * inner / max(draws, 1))
        return TensorStatistics(shape, axis, peaks, sample, weights)

    def add(self, part: TensorStatistics) -> None:
        """In the order of the batches."""
        self._shapes.add(part.shape)
        last = self._parts[-1].peaks if self._parts else None
        if last is not None and not len(part.weights) and last.shape == part.peaks.shape:
            np.maximum(last, part.peaks, out=last)
        else:
            self._parts.append(part)

    def finished(self) -> TensorStatistics:
        parts = self._parts
        if len({len(part.sample) for part in parts}) > 1:
            parts = list(map(_as_one_channel, parts))
        return TensorStatistics(
            parts[0].shape if len(self._shapes) == 1 else (),
            parts[0].axis,
            np.concatenate([part.peaks for part in parts]),
            np.concatenate([part.sample for part in parts], axis=1),
            np.concatenate([part.weights for part in parts]),
        )


@lru_cache(256)
def _drawn(shape: tuple[int, int, int], draws: int, batch: int) -> np.ndarray:
    """[channel][draw]: flat indices into [outer][channel][inner], other ones for each channel."""
    outer, channels, inner = shape
    if draws == outer * inner:
        positions = np.arange(draws)[None]
    else:
        positions = spread_draw(outer * inner, channels * draws, batch).reshape(channels, draws)
    row, column = np.divmod(positions, max(inner, 1))
    return np.asarray((row * channels + np.arange(channels)[:, None]) * inner + column)


def _as_one_channel(part: TensorStatistics) -> TensorStatistics:
    peaks = part.peaks.max(axis=2, keepdims=True, initial=0)
    weights = np.tile(part.weights, len(part.sample))
    return replace(part, peaks=peaks, sample=part.sample.reshape(1, -1), weights=weights)
