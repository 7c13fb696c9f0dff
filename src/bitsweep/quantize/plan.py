"""A calibrated model, from which versions with any widths for its layers are made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import ml_dtypes
import numpy as np
import onnx

from bitsweep.data.inputs import Inputs
from bitsweep.formats import format_of
from bitsweep.graph.rewrites.recurrent import unroll
from bitsweep.quantize.calibration import calibrate
from bitsweep.quantize.embeddings import quantize_embeddings, quantized_table
from bitsweep.quantize.layers import Layer, find_layers
from bitsweep.quantize.methods.nearest import Nearest
from bitsweep.quantize.methods.table import METHODS
from bitsweep.quantize.placement import Placement, first_and_last, place_tensors
from bitsweep.quantize.qdq import LARGEST_BIAS, QuantizedLayer, insert_qdq
from bitsweep.quantize.ranges import Quantization
from bitsweep.quantize.settings import Precision, Weights
from bitsweep.quantize.transforms.equalize import equalize
from bitsweep.quantize.transforms.smoothquant import smooth
from bitsweep.quantize.weights import QuantizedWeights, quantize_rows
from bitsweep.support.errors import BitsweepError

_FEW_CHANNELS = 4
"""First and depthwise layers are cheap and sensitive, so they are spared the pair limit."""
_BYTE = 8


@dataclass(frozen=True)
class Width:
    """Bits. Activations that stay in float32 have none."""

    weights: int
    activations: int | None


Widths = Mapping[str, Width]
"""By layer."""


class Plan:
    """`model` is the float one, after any transforms."""

    def __init__(
        self, model: onnx.ModelProto, inputs: Inputs, precision: Precision, threads: int
    ) -> None:
        if precision.weights is None:
            raise ValueError("a float precision has nothing to quantize")
        model = unroll(model)
        if precision.equalize:
            model = equalize(model)
        if precision.smoothing is not None:
            model = smooth(model, precision.smoothing, inputs, threads)
        self.model, self._precision, self._weights = model, precision, precision.weights
        self.layers = find_layers(model.graph)
        if not self.layers:
            raise BitsweepError(
                "The model has no convolution or matrix product with constant weights to quantize. "
                "Sweep it with precisions=[fp32]."
            )
        self.placement = Placement()
        if precision.has_integer_activations:
            self.placement = place_tensors(model.graph, self.layers)
        self._range_of = self.placement.ranges
        self._multiplied = {layer.source for layer in self.layers}
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        counted = {*self._range_of.values()}
        if precision.activations and not counted:
            counted = self._multiplied
        covariance = METHODS[self._weights.rounding].needs_covariance
        self._calibration = calibrate(model, counted, self.layers, covariance, inputs, threads)
        self._edges = first_and_last(model.graph, self.layers)
        self.quantized_layer = cache(self._quantized_layer)
        self.quantization = cache(self._quantization)
        self.quantized_table = cache(self._quantized_table)
        self._method = lru_cache(1)(self._method_for)

    def widths(self, wanted: Width | None = None) -> dict[str, Width]:
        """The precision's own, or `wanted`, in all but the first and last layers."""
        activations, least = self._precision.activations, self._precision.first_and_last_bits or 0
        wanted = wanted or Width(self._weights.bits, activations.bits if activations else None)
        edge = Width(
            max(wanted.weights, least), wanted.activations and max(wanted.activations, least)
        )
        return {each.name: edge if each.name in self._edges else wanted for each in self.layers}

    def quantized(self, widths: Widths) -> onnx.ModelProto:
        layers = {each.name: self.quantized_layer(each, widths[each.name]) for each in self.layers}
        model = insert_qdq(self.model, layers, self.activations(widths))
        return (
            quantize_embeddings(model, self.quantized_table)
            if self._precision.embeddings
            else model
        )

    @property
    def table_bits(self) -> int | None:
        """The width of embedding tables, if they are narrowed."""
        return self._weights.bits if self._precision.embeddings else None

    def activations(self, widths: Widths) -> dict[str, Quantization]:
        """A tensor is as wide as the widest layer that owns it.

        One that no layer multiplies fills at least its byte, since fewer bits would gain nothing.
        """
        found = {}
        for name, owners in self.placement.owners.items():
            bits = max(widths[layer].activations or _BYTE for layer in owners)
            least = 0 if self._range_of[name] in self._multiplied else _BYTE
            found[name] = self.quantization(name, max(bits, least))
        return found

    def source_quantization(self, layer: Layer, width: Width) -> Quantization | None:
        is_integer = self._range_of and width.activations
        return self.quantization(layer.source, width.activations) if is_integer else None

    def weight_bytes(self, layer: Layer, width: Width) -> float:
        """As a library stores them."""
        return layer.rows.size * format_of(self._weights.format, width.weights).stored_bits / _BYTE

    def _quantization(self, tensor: str, bits: int) -> Quantization:
        if self._precision.activations is None:
            raise ValueError("the activations stay in float")
        how = self._precision.activations.model_copy(update={"bits": bits})
        return Quantization.of(self._calibration.histograms[self._range_of[tensor]], how)

    def _quantized_table(self, name: str) -> QuantizedWeights:
        return quantized_table(onnx.numpy_helper.to_array(self._constants[name]), self._weights)

    def _settings(self, layer: Layer, width: Width) -> Weights:
        how, inputs = self._weights, layer.rows.shape[2]
        can_group = layer.groups == 1 and layer.has_patches and width.weights == how.bits
        changes = {
            "bits": width.weights,
            "pair_limit": how.pair_limit and inputs > _FEW_CHANNELS and bool(self._range_of),
            "group_size": how.group_size if can_group and inputs > _FEW_CHANNELS else None,
        }
        return how.model_copy(update=changes)

    def _method_for(self, layer: Layer) -> Nearest:
        if not layer.has_patches:
            return Nearest()
        is_corrected = self._weights.bias_correction and layer.bias is not None
        return METHODS[self._weights.rounding](self._calibration.moments[layer.name], is_corrected)

    def _quantized_layer(self, layer: Layer, width: Width) -> QuantizedLayer:
        how = self._settings(layer, width)
        bias = layer.bias
        source = self.source_quantization(layer, width)
        smallest_scale: np.ndarray | float = 0.0
        if source and source.bits == _BYTE and how.bits <= _BYTE and bias is not None:
            # A channel with next to no weights needs a coarser scale, or its bias would overflow.
            smallest_scale = abs(bias) / (float(source.scale) * LARGEST_BIAS)
        rows = quantize_rows(layer.rows, smallest_scale, how, self._method(layer))
        if bias is not None and how.bias_correction and layer.has_patches:
            error = (rows.real() - layer.rows).reshape(layer.groups, -1, layer.rows[0].size)
            shift = error @ self._calibration.moments[layer.name].mean()[..., None].astype(
                np.float32
            )
            bias = bias - shift.ravel()
        return QuantizedLayer(layer, rows, bias, self._half(layer))

    def _half(self, layer: Layer) -> type | None:
        how = self._precision.activations
        if how is None or how.format == "integer":
            return None
        seen = self._calibration.histograms[layer.source]
        half = how.number_format
        if max(-seen.low, seen.high) > float(ml_dtypes.finfo(half.activations).max):
            raise BitsweepError(
                f"Tensor {layer.source!r} grows too large for {half.name}. Use bf16."
            )
        return half.activations

    def alone(self, layers: Sequence[Layer], widths: Widths) -> tuple[onnx.ModelProto, list[str]]:
        """These layers quantized side by side, and the float model's tensor for each input."""
        constants = self._constants
        graph, sources, activations = onnx.GraphProto(name="layers"), [], {}
        for layer in layers:
            own = len(graph.node)
            graph.node.extend(layer.nodes)
            for index, name in enumerate(layer.node.input):
                if name and name not in constants:
                    alias = graph.node[own].input[index] = f"{layer.name} input {index}"
                    graph.input.append(
                        onnx.helper.make_tensor_value_info(alias, onnx.TensorProto.FLOAT, None)
                    )
                    sources.append(name)
            if source := self.source_quantization(layer, widths[layer.name]):
                activations[graph.node[own].input[0]] = source
            graph.output.append(onnx.ValueInfoProto(name=layer.output))
        read = dict.fromkeys(name for node in graph.node for name in node.input)
        graph.initializer.extend(constants[name] for name in read if name in constants)
        narrow = {layer.name: self.quantized_layer(layer, widths[layer.name]) for layer in layers}
        opsets, version = self.model.opset_import, self.model.ir_version
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=version)
        return insert_qdq(model, narrow, activations), sources
