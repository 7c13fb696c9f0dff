"""The span of values that each channel's integers cover, for the least error on unseen inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitsweep.quantize.activations.tensor_statistics import TensorStatistics
from bitsweep.quantize.layers import Layer

_MARGINS = np.array([1, 1.25, 1.6, 2, 3])
_FLOORS = (0.03, 0.25, 1)
"""Times the median span: a channel that slept through calibration may still wake."""
_STRENGTHS = (0, 0.25, 0.5, 0.75, 1)
"""From one span for all channels to each its own."""
_WORTHWHILE = 0.7
"""The share of a tensor's error that may remain, for separate spans to be worth having."""
_CLIPPED = 8
"""A clipped extreme counts this often, as the values next to it would be clipped too."""
_NEGATIVE_SHARES = np.arange(1, 64)[:, None] / 64
_MOST_OUTPUTS = 128
"""Of a layer. So many show how its weights suffer."""
_TINY = 1e-30


@dataclass(frozen=True, eq=False)
class Spans:
    """Each channel runs from -`negative` * its size to (1 - `negative`) * its size."""

    sizes: np.ndarray
    negative: float


def choose_spans(
    ranges: TensorStatistics, layers: Sequence[Layer], bits: tuple[int, int]
) -> Spans | None:
    """None if one span serves about as well. `layers` multiply the tensor.

    `bits` are those of their weights and of the tensor. Each rule is judged by what it would have
    clipped, had calibration lacked the input that set a channel's extreme.
    """
    if ranges.extremes.shape[1] < 2 or not ranges.runners_up.any():
        return None
    variance = ranges.variance()
    products = [_Product(layer, variance, bits[0]) for layer in layers]
    sides = _sides(ranges.extremes)
    typical = _spans(ranges.extremes, sides, [0.25], [1])

    def noise(sides: np.ndarray, floors: Sequence[float], strengths: Sequence[float]) -> np.ndarray:
        """[margin][floor and strength]"""
        sizes, blind = (
            _MARGINS[:, None, None] * _spans(extremes, sides, floors, strengths)
            for extremes in (ranges.extremes, ranges.runners_up)
        )
        passed = np.maximum(ranges.extremes[:, None, None] - sides[..., None, None] * blind, 0)
        clipped = np.square(passed).sum(axis=0)
        errors = np.square(sizes / (2 ** bits[1] - 1)) / 12 + _CLIPPED * clipped / ranges.count
        if not products:
            return np.asarray(np.mean(errors / np.square(typical), axis=-1))
        return np.asarray(sum(layer.noise(sizes[0], errors) for layer in products))

    noises, whole = noise(sides, _FLOORS, _STRENGTHS), ranges.extremes.max(axis=1, keepdims=True)
    if noises.min() > _WORTHWHILE * noise(whole / whole.sum(), [1], [0])[0, 0]:
        return None
    margin, rule = np.unravel_index(noises.argmin(), noises.shape)
    sizes = _MARGINS[margin] * _spans(ranges.extremes, sides, _FLOORS, _STRENGTHS)[rule]
    return Spans(sizes, float(sides[0, 0]))


def _sides(extremes: np.ndarray) -> np.ndarray:
    """The shares of the integers below and above zero, which all channels have in common."""
    low, high = extremes
    share = float(low.any())
    if low.any() and high.any():
        spans = np.maximum(low / _NEGATIVE_SHARES, high / (1 - _NEGATIVE_SHARES))
        share = _NEGATIVE_SHARES[np.log(spans + _TINY).sum(axis=1).argmin(), 0]
    return np.array([[share], [1 - share]])


def _spans(
    extremes: np.ndarray, sides: np.ndarray, floors: Sequence[float], strengths: Sequence[float]
) -> np.ndarray:
    """[floor and strength][channel]"""
    needed = (extremes / np.maximum(sides, _TINY)).max(axis=0)
    floored = np.maximum(needed, np.reshape(floors, (-1, 1)) * np.median(needed[needed > 0]))
    spans = needed.max() * (floored[:, None] / needed.max()) ** np.reshape(strengths, (-1, 1))
    return np.asarray(spans.reshape(-1, len(needed)))


class _Product:
    """A layer that mixes channels pays for even activations with uneven weights."""

    def __init__(self, layer: Layer, variance: np.ndarray, bits: int) -> None:
        self._taps, inputs = layer.taps, layer.inputs
        step = -(-layer.outputs // _MOST_OUTPUTS) if layer.groups == 1 else 1
        rows = layer.matrix_rows(slice(None, None, step))
        matrix = rows.reshape(layer.groups, -1, self._taps, inputs)
        self._variance = variance.reshape(layer.groups, inputs)
        self._energy = np.square(matrix).sum(axis=2)
        self._steps = abs(matrix).max(axis=2) / 2 ** (bits - 1)
        signal = self._through(variance)
        # An output that hardly varies would outweigh all the others.
        self._signal = np.maximum(signal, max(0.01 * float(np.median(signal)), _TINY))

    def _through(self, by_input: np.ndarray) -> np.ndarray:
        """From [...][channel] to [...][group][output]."""
        columns = by_input.reshape(-1, *self._variance.shape).astype(np.float32)
        outputs = (self._energy @ columns.transpose(1, 2, 0)).transpose(2, 0, 1)
        return np.asarray(outputs.reshape(*by_input.shape[:-1], *outputs.shape[1:]), float)

    def noise(self, sizes: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Relative to its outputs, from its input's squared errors and its rounded weights.

        `sizes` are [rule][channel], and `errors` [margin][rule][channel].
        """
        scales = (sizes / sizes.max(axis=1, keepdims=True)).astype(np.float32)
        scales = scales.reshape(-1, *self._variance.shape)
        steps = np.stack([(self._steps * scale[:, None]).max(axis=2) for scale in scales])
        inputs = self._taps * (self._variance / np.square(scales)).sum(axis=2, keepdims=True)
        ratios = (self._through(errors) + np.square(steps) / 12 * inputs) / self._signal
        return np.asarray(np.mean(ratios / (1 + ratios), axis=(2, 3)))
