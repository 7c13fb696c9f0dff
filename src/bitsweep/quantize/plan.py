"""A calibrated model, from which versions with any widths for its layers are made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import ml_dtypes
import numpy as np
import onnx

from bitsweep.datasets.inputs import Inputs
from bitsweep.errors import BitsweepError
from bitsweep.models.editing import copy_of
from bitsweep.models.recurrent import unroll
from bitsweep.quantize.calibration import calibrate
from bitsweep.quantize.compensation import Compensation
from bitsweep.quantize.embeddings import narrow_table, quantize_embeddings
from bitsweep.quantize.layers import Layer, find_layers
from bitsweep.quantize.placement import Placement, first_and_last, place
from bitsweep.quantize.qdq import LARGEST_BIAS, NarrowLayer, insert_qdq
from bitsweep.quantize.ranges import Quantization
from bitsweep.quantize.rescaling import equalize, smooth
from bitsweep.quantize.weights import NarrowRows, half_type, quantize_rows
from bitsweep.settings import Precision, Weights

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
    """Takes the float model over, and may rescale it."""

    def __init__(
        self, model: onnx.ModelProto, inputs: Inputs, precision: Precision, threads: int
    ) -> None:
        if precision.weights is None:
            raise ValueError("a float precision has nothing to quantize")
        self.model, self._precision, self._weights = model, precision, precision.weights
        unroll(model)
        if precision.equalize:
            equalize(model.graph)
        if precision.smoothing is not None:
            smooth(model, precision.smoothing, inputs, threads)
        self.layers = find_layers(model.graph)
        if not self.layers:
            raise BitsweepError(
                "The model has no convolution or matrix product with constant weights to quantize. "
                "Sweep it with precisions=[fp32]."
            )
        self.placement = Placement()
        if precision.has_integer_activations:
            self.placement = place(model.graph, self.layers)
        self._range_of = self.placement.ranges
        self._multiplied = {layer.source for layer in self.layers}
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        counted = {*self._range_of.values()}
        if precision.activations and not counted:
            counted = self._multiplied
        compensates = self._weights.rounding == "compensated"
        self._calibration = calibrate(model, counted, self.layers, compensates, inputs, threads)
        self._edges = first_and_last(model.graph, self.layers)
        self.narrow_layer = cache(self._narrow_layer)
        self.quantization = cache(self._quantization)
        self.narrow_table = cache(self._narrow_table)
        self._compensation = lru_cache(1)(self._factorized)

    def widths(self, wanted: Width | None = None) -> dict[str, Width]:
        """The precision's own, or `wanted`, in all but the first and last layers."""
        activations, least = self._precision.activations, self._precision.first_and_last_bits or 0
        wanted = wanted or Width(self._weights.bits, activations.bits if activations else None)
        edge = Width(
            max(wanted.weights, least), wanted.activations and max(wanted.activations, least)
        )
        return {each.name: edge if each.name in self._edges else wanted for each in self.layers}

    def quantized(self, widths: Widths) -> onnx.ModelProto:
        model = copy_of(self.model)
        narrow = {layer.name: self.narrow_layer(layer, widths[layer.name]) for layer in self.layers}
        insert_qdq(model.graph, narrow, self.activations(widths))
        if self._precision.embeddings:
            quantize_embeddings(model.graph, self._weights, self.narrow_table)
        return model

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
        """As a library stores them: five to seven bits fill a byte."""
        return layer.rows.size * (_BYTE if 4 < width.weights < _BYTE else width.weights) / _BYTE

    def _quantization(self, tensor: str, bits: int) -> Quantization:
        if self._precision.activations is None:
            raise ValueError("the activations stay in float")
        how = self._precision.activations.model_copy(update={"bits": bits})
        return Quantization.of(self._calibration.histograms[self._range_of[tensor]], how)

    def _narrow_table(self, name: str) -> NarrowRows:
        return narrow_table(onnx.numpy_helper.to_array(self._constants[name]), self._weights)

    def _settings(self, layer: Layer, width: Width) -> Weights:
        how, inputs = self._weights, layer.rows.shape[2]
        can_group = layer.groups == 1 and layer.has_patches and width.weights == how.bits
        changes = {
            "bits": width.weights,
            "pair_limit": how.pair_limit and inputs > _FEW_CHANNELS and bool(self._range_of),
            "group_size": how.group_size if can_group and inputs > _FEW_CHANNELS else None,
        }
        return how.model_copy(update=changes)

    def _factorized(self, layer: Layer) -> Compensation | None:
        if self._weights.rounding != "compensated" or not layer.has_patches:
            return None
        moments = self._calibration.moments[layer.name]
        # A corrected bias takes care of the mean.
        covariance = moments.covariance(self._weights.bias_correction and layer.bias is not None)
        return Compensation(covariance, moments.samples)

    def _narrow_layer(self, layer: Layer, width: Width) -> NarrowLayer:
        how, bias, source = (
            self._settings(layer, width),
            layer.bias,
            self.source_quantization(layer, width),
        )
        smallest_scale: np.ndarray | float = 0.0
        if source and source.bits == _BYTE and how.bits <= _BYTE and bias is not None:
            # A channel with next to no weights needs a coarser scale, or its bias would overflow.
            smallest_scale = abs(bias) / (float(source.scale) * LARGEST_BIAS)
        rows = quantize_rows(layer.rows, smallest_scale, how, self._compensation(layer))
        if bias is not None and how.bias_correction and layer.has_patches:
            error = (rows.real() - layer.rows).reshape(layer.groups, -1, layer.rows[0].size)
            shift = error @ self._calibration.moments[layer.name].mean()[..., None].astype(
                np.float32
            )
            bias = bias - shift.ravel()
        return NarrowLayer(layer, rows, bias, self._half(layer))

    def _half(self, layer: Layer) -> type | None:
        how = self._precision.activations
        if how is None or how.format == "integer":
            return None
        seen = self._calibration.histograms[layer.source]
        if max(-seen.low, seen.high) > float(ml_dtypes.finfo(half_type(how)).max):
            raise BitsweepError(f"Tensor {layer.source!r} grows too large for float16. Use bf16.")
        return half_type(how)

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
        narrow = {layer.name: self.narrow_layer(layer, widths[layer.name]) for layer in layers}
        insert_qdq(graph, narrow, activations)
        opsets, version = self.model.opset_import, self.model.ir_version
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=version), sources
