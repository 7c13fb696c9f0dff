"""The noise that each layer makes at its own outputs, which costs one run of the float model."""

import numpy as np

from bitsweep.data.inputs import Inputs
from bitsweep.quantize.activations.clipping import Quantization
from bitsweep.quantize.activations.node_stream import NodeStream, layer_blocks
from bitsweep.quantize.activations.walk import walk
from bitsweep.quantize.qdq.insert import QuantizedLayer
from bitsweep.quantize.sensitivity.noise_sources import noise_sources
from bitsweep.quantize.sensitivity.tracing import Noise
from bitsweep.quantize.state import QuantizedParameters, QuantizerState

_MOST_OUTPUTS, _MOST_PATCHES = 256, 256


def measure_local_noise(
    state: QuantizerState, parameters: QuantizedParameters, inputs: Inputs, threads: int
) -> dict[str, Noise]:
    """By the keys of `noise_sources`. Only plain layers are measured, and nothing is traced."""
    noises = dict.fromkeys(noise_sources(state), Noise(0, 0, 0))
    arrays, count = next(inputs.batches())
    floats = NodeStream(state.model, [arrays], threads, state.folder, {})
    for block in walk(layer_blocks(state.model.graph, state.layers), floats):
        for layer in block.layers:
            if layer.is_plain and layer.name in parameters.layers:
                source = floats.store.read(layer.source, 0)
                stored = parameters.activations.get(layer.source)
                ratio = _noise_ratio(parameters.layers[layer.name], source, stored)
                noises[layer.name] = Noise(ratio, 0, count)
    return noises


def _noise_ratio(
    quantized: QuantizedLayer, source: np.ndarray, stored: Quantization | None
) -> float:
    """Of a sample of its outputs. Activations that are rounded in blocks count as exact."""
    layer, narrow = quantized.layer, quantized.multiplied(source, stored)
    outputs = np.unique(np.linspace(0, layer.outputs - 1, _MOST_OUTPUTS).astype(int))

    def product(rows: np.ndarray, values: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        sums = layer.patches(values, _MOST_PATCHES)[0] @ rows.reshape(len(rows), -1).T
        return np.asarray(sums if bias is None else sums + bias[outputs])

    bias = layer.bias if quantized.bias is None else quantized.bias
    exact = product(layer.matrix_rows(outputs), source, layer.bias)
    error = product(quantized.weights.only(outputs).real(), narrow, bias) - exact
    signal, noise = (np.square(x, dtype=np.float64).sum() for x in (exact, error))
    return float(noise / signal) if signal else 0
