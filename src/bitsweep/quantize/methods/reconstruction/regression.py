"""Fits a layer in closed form, from its quantized model's inputs to its float model's outputs."""

from dataclasses import replace

import numpy as np

from bitsweep.quantize.bit_config import BitConfig
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.methods.gptq import Gptq
from bitsweep.quantize.methods.qronos import Drift
from bitsweep.quantize.state import QuantizedParameters, QuantizerState

_MOST_PATCHES = 2048
"""Of one batch."""


class Regression:
    def __init__(self, layer: Layer, start: QuantizedParameters) -> None:
        self._start, self._quantized = start, start.layers[layer.name]
        self._layer = layer
        self._matrix = layer.scaled_matrix(self._quantized.channel_scale).reshape(
            layer.groups, -1, layer.columns
        )
        self.drift = Drift(self._matrix)

    def add(self, floats: np.ndarray, quantized: np.ndarray) -> None:
        """Samples of its source in both models, before it is rounded."""
        layer, channel_scale = self._layer, self._quantized.channel_scale
        if how := self._start.activations.get(layer.source):
            quantized = how.rounded(quantized)
        joined = (
            np.concatenate(x, axis=int(layer.channel_axis is None)) for x in (floats, quantized)
        )
        sources = (x if channel_scale is None else x / channel_scale for x in joined)
        self.drift.add(*(layer.patches(x, _MOST_PATCHES, self.drift.samples) for x in sources))

    def result(self, state: QuantizerState, config: BitConfig) -> QuantizedParameters:
        layer, drift = self._layer, self.drift
        is_centred = layer.bias is not None
        aim = (self._matrix + drift.correction(is_centred)).reshape(-1, layer.taps, layer.inputs)
        weights, bias = (
            state.quantized_matrix(layer, config, aim, Gptq(drift, is_centred)),
            layer.bias,
        )
        if bias is not None:
            bias = bias + drift.mean_error(weights.real().reshape(self._matrix.shape)).ravel()
        fitted = replace(self._quantized, weights=weights, bias=bias)
        return replace(self._start, layers=self._start.layers | {layer.name: fitted})
