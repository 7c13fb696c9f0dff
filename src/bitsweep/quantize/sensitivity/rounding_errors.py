"""The error that each rounding makes in the float model's tensors."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from bitsweep.graph.node_runner import NodeRunner
from bitsweep.graph.reading import GraphIndex
from bitsweep.quantize.activations.clipping import Quantization
from bitsweep.quantize.bit_config import BitConfigs
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.sensitivity.noise_sources import Lookup, NoiseSource, Stored
from bitsweep.quantize.state import QuantizerState

Values = Mapping[str, np.ndarray]


class RoundingErrors:
    """`needed` are the float model's tensors that they are computed from."""

    def __init__(self, state: QuantizerState, sources: Sequence[NoiseSource], threads: int) -> None:
        self._state, self._sources = state, sources
        self._index, self._runner = GraphIndex(state.model.graph), NodeRunner(state.model, threads)
        operands = {name for layer in state.layers for name in layer.node.input if name}
        self.needed = {
            *operands.difference(self._index.constants),
            *(source.ids for source in sources if isinstance(source, Lookup)),
            *(source.output for source in sources),
        }

    def at(self, configs: BitConfigs, values: Values) -> list[np.ndarray]:
        """For each source. One that rounds nothing has a single zero."""
        stored, errors = self._state.activations(configs), []
        for source in self._sources:
            exact = values[source.output]
            if isinstance(source, Stored):
                rounded = stored[source.name].rounded(exact) if source.name in stored else None
            elif isinstance(source, Lookup):
                rounded = self._looked_up(source, configs, values)
            else:
                rounded = self._product(source, configs, stored.get(source.source), values)
            errors.append(np.asarray(0 if rounded is None else rounded - exact, np.float32))
        return errors

    def _looked_up(self, source: Lookup, configs: BitConfigs, values: Values) -> np.ndarray | None:
        if not (config := self._state.table_config(source.name, configs)).weights:
            return None
        rows = self._state.quantized_table(source.table, config).only(values[source.ids].ravel())
        return rows.real().reshape(values[source.output].shape)

    def _product(
        self, layer: Layer, configs: BitConfigs, stored: Quantization | None, values: Values
    ) -> np.ndarray | None:
        config, source, bias = configs[layer.name], values[layer.source], layer.bias
        if config.weights:
            quantized = self._state.quantized_layer(layer, config)
            source, bias = quantized.multiplied(source, stored), quantized.bias
            weights = layer.as_stored(quantized.weights.real())
        elif stored:
            source, weights = stored.rounded(source), self._index.array(layer.node.input[1])
        else:
            return None
        node = onnx.NodeProto(op_type=layer.node.op_type, attribute=layer.node.attribute)
        if bias is None:
            others = filter(None, layer.node.input[2:])
            rest = [values[name] if name in values else self._index.array(name) for name in others]
        else:
            rest = [] if len(layer.nodes) > 1 else [bias]
        node.input.extend(["source", "weights", "bias"][: 2 + len(rest)])
        node.output.append(layer.name)
        (product,) = self._runner(node, [source, weights, *rest])
        return product + bias if len(layer.nodes) > 1 else product
