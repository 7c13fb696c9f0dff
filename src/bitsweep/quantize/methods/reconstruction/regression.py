"""Fits a layer in closed form, from its quantized model's inputs to its float model's outputs."""

from dataclasses import replace

import numpy as np

from bitsweep.quantize.layers import Layer
from bitsweep.quantize.methods.gptq import Gptq
from bitsweep.quantize.methods.qronos import Drift
from bitsweep.quantize.state import Plan, Rounded, Width

_MOST_PATCHES = 2048
"""Of one batch."""


class Regression:
    def __init__(self, layer: Layer, start: Rounded) -> None:
        self._start, self._own = start, start.layers[layer.name]
        self._layer = layer
        self._rows = layer.rows_with_gain(self._own.gain).reshape(layer.groups, -1, layer.columns)
        self.drift = Drift(self._rows)

    def add(self, floats: np.ndarray, quantized: np.ndarray) -> None:
        """Samples of its source in both models, before it is rounded."""
        layer, gain = self._layer, self._own.gain
        if how := self._start.activations.get(layer.source):
            quantized = how.rounded(quantized)
        joined = (
            np.concatenate(x, axis=int(layer.channel_axis is None)) for x in (floats, quantized)
        )
        sources = (x if gain is None else x / gain for x in joined)
        self.drift.add(*(layer.patches(x, _MOST_PATCHES, self.drift.samples) for x in sources))

    def result(self, plan: Plan, width: Width) -> Rounded:
        layer, drift = self._layer, self.drift
        is_centred = layer.bias is not None
        aim = (self._rows + drift.correction(is_centred)).reshape(-1, layer.taps, layer.inputs)
        weights, bias = plan.rounded_rows(layer, width, aim, Gptq(drift, is_centred)), layer.bias
        if bias is not None:
            bias = bias + drift.mean_error(weights.real().reshape(self._rows.shape)).ravel()
        own = replace(self._own, weights=weights, bias=bias)
        return replace(self._start, layers=self._start.layers | {layer.name: own})
