"""The span of values that each channel's integers cover, for the least error on unseen inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from bitsweep.quantize.activations.channel_ranges import ChannelRanges
from bitsweep.quantize.layers import Layer

_MARGINS = (1, 1.25, 1.6, 2, 3)
_FLOORS = (0.03, 0.25, 1)
"""Times the median span: a channel that slept through calibration may still wake."""
_STRENGTHS = (0, 0.25, 0.5, 0.75, 1)
"""From one span for all channels to each its own."""
_WORTHWHILE = 0.7
"""The share of a tensor's error that may remain, for separate spans to be worth having."""
_CLIPPED = 8
"""A clipped extreme counts this often, as the values next to it would be clipped too."""
_NEGATIVE_SHARES = np.arange(1, 64)[:, None] / 64
_TINY = 1e-30


@dataclass(frozen=True, eq=False)
class Spans:
    """Each channel runs from -`negative` * its size to (1 - `negative`) * its size."""

    sizes: np.ndarray
    negative: float


def choose_spans(
    ranges: ChannelRanges, layers: Sequence[Layer], bits: tuple[int, int]
) -> Spans | None:
    """None if one span serves about as well. `layers` multiply the tensor.

    `bits` are those of their weights and of the tensor. Each rule is judged by what it would have
    clipped, had calibration lacked the input that set a channel's extreme.
    """
    if ranges.extremes.shape[1] < 2 or not ranges.runners_up.any():
        return None
    products = [_Product(layer, ranges.variance, bits[0]) for layer in layers]
    sides = _sides(ranges.extremes)
    typical = _spans(ranges.extremes, sides, 1, 0.25, 1)

    def noise(sides: np.ndarray, rule: tuple[float, float, float]) -> float:
        sizes, blind = (
            _spans(extremes, sides, *rule) for extremes in (ranges.extremes, ranges.runners_up)
        )
        clipped = np.square(np.maximum(ranges.extremes - sides * blind, 0)).sum(axis=0)
        errors = np.square(sizes / (2 ** bits[1] - 1)) / 12 + _CLIPPED * clipped / ranges.count
        ratios = [layer.noise(sizes, errors) for layer in products]
        return sum(ratios) if ratios else float(np.mean(errors / np.square(typical)))

    best = min(product(_MARGINS, _FLOORS, _STRENGTHS), key=lambda rule: noise(sides, rule))
    whole = ranges.extremes.max(axis=1, keepdims=True)
    if noise(sides, best) > _WORTHWHILE * noise(whole / whole.sum(), (1, 1, 0)):
        return None
    return Spans(_spans(ranges.extremes, sides, *best), float(sides[0, 0]))


def _sides(extremes: np.ndarray) -> np.ndarray:
    """The shares of the integers below and above zero, which all channels have in common."""
    low, high = extremes
    share = float(low.any())
    if low.any() and high.any():
        spans = np.maximum(low / _NEGATIVE_SHARES, high / (1 - _NEGATIVE_SHARES))
        share = _NEGATIVE_SHARES[np.log(spans + _TINY).sum(axis=1).argmin(), 0]
    return np.array([[share], [1 - share]])


def _spans(
    extremes: np.ndarray, sides: np.ndarray, margin: float, floor: float, strength: float
) -> np.ndarray:
    needed = (extremes / np.maximum(sides, _TINY)).max(axis=0)
    needed = np.maximum(needed, floor * np.median(needed[needed > 0]))
    return np.asarray(margin * needed.max() * (needed / needed.max()) ** strength)


class _Product:
    """A layer that mixes channels pays for even activations with uneven weights."""

    def __init__(self, layer: Layer, variance: np.ndarray, bits: int) -> None:
        self._taps, inputs = layer.taps, layer.inputs
        matrix = layer.matrix.reshape(layer.groups, -1, self._taps, inputs)
        self._variance = variance.reshape(layer.groups, inputs)
        self._energy = np.square(matrix).sum(axis=2)
        self._steps = abs(matrix).max(axis=2) / 2 ** (bits - 1)
        signal = self._through(variance)
        # An output that hardly varies would outweigh all the others.
        self._signal = np.maximum(signal, max(0.01 * float(np.median(signal)), _TINY))
        self._known: dict[bytes, np.ndarray] = {}

    def _through(self, by_input: np.ndarray) -> np.ndarray:
        columns = by_input.reshape(*self._variance.shape, 1).astype(np.float32)
        return np.asarray((self._energy @ columns)[..., 0], float)

    def noise(self, sizes: np.ndarray, errors: np.ndarray) -> float:
        """Relative to its outputs, from its input's squared errors and its rounded weights."""
        scale = (sizes / sizes.max()).reshape(self._variance.shape).astype(np.float32)
        if (key := scale.tobytes()) not in self._known:
            steps = (self._steps * scale[:, None]).max(axis=2)
            inputs = self._taps * (self._variance / np.square(scale)).sum(axis=1, keepdims=True)
            self._known[key] = np.square(steps) / 12 * inputs
        ratios = (self._through(errors) + self._known[key]) / self._signal
        return float(np.mean(ratios / (1 + ratios)))
