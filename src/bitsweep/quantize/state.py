"""A calibrated model, from which versions with any widths for its layers are made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx

from bitsweep.data.inputs import Inputs
from bitsweep.formats import ACTIVATION_BLOCK, format_of
from bitsweep.graph.external import array_in, is_large, is_serializable, move_to_disk
from bitsweep.graph.rewrites.recurrent import unroll
from bitsweep.quantize.activations.calibration import Calibration, calibrate
from bitsweep.quantize.activations.channel_scales import ChannelScales, choose_channel_scales
from bitsweep.quantize.activations.clipping import Quantization
from bitsweep.quantize.activations.placement import Placement, first_and_last, place_tensors
from bitsweep.quantize.embeddings import lookups, quantize_embeddings, quantized_table, tied_tables
from bitsweep.quantize.layers import NO_LAYERS, Layer, find_layers
from bitsweep.quantize.methods.nearest import Nearest
from bitsweep.quantize.methods.sequential import round_in_order
from bitsweep.quantize.methods.table import METHODS
from bitsweep.quantize.methods.weights import QuantizedWeights, quantize_rows, row_slices
from bitsweep.quantize.qdq.insert import LARGEST_BIAS, QuantizedLayer, insert_qdq
from bitsweep.quantize.settings import Precision, Weights
from bitsweep.quantize.transforms.equalize import equalize
from bitsweep.quantize.transforms.shortcuts import with_own_shortcuts
from bitsweep.quantize.transforms.smoothquant import smooth
from bitsweep.support.errors import BitsweepError

_BYTE = 8


@dataclass(frozen=True)
class Width:
    """Bits. What stays in float32 has none.

    The formats and methods are the precision's own, or those under this `pattern` in its `layers`.
    """

    weights: int | None
    activations: int | None
    pattern: str | None = None


FLOAT = Width(None, None)
Widths = Mapping[str, Width]
"""By layer. It may also hold a rounded tensor or table, under its `tensor_key`."""


def tensor_key(name: str) -> str:
    """A tensor often has the name of the layer that writes it."""
    return f"{name}\0stored"


@dataclass(frozen=True)
class Rounded:
    """All that a quantized file adds to the float one. `tables` are by the node that reads them."""

    layers: dict[str, QuantizedLayer]
    activations: dict[str, Quantization]
    tables: dict[str, QuantizedWeights]

    def applied_to(self, model: onnx.ModelProto) -> onnx.ModelProto:
        model = insert_qdq(model, self.layers, self.activations)
        return quantize_embeddings(model, self.tables) if self.tables else model


class Plan:
    """`model` is the float one, after any transforms.

    What does not fit in memory or in one ONNX file goes to `folder`, which a large model needs.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Inputs,
        precision: Precision,
        threads: int,
        folder: Path | None = None,
    ) -> None:
        if precision.weights is None:
            raise ValueError("a float precision has nothing to quantize")
        self.precision, self._weights, self.folder = precision, precision.weights, folder
        self._inputs, self._threads = inputs, threads
        self.model = model = self._transformed(model)
        self.is_large = is_large(model)
        self.layers = find_layers(model.graph)
        if not self.layers:
            raise BitsweepError(NO_LAYERS)
        self.placement = Placement()
        if any(used.has_integer_activations for used in precision.used):
            self.placement = place_tensors(model.graph, self.layers)
        self._range_of = self.placement.ranges
        self._multiplied = {layer.source for layer in self.layers}
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._tied = tied_tables(model.graph, self.layers) if precision.is_sequential else {}
        self._scales = self._channel_scales(inputs, threads)
        self._gains = self._scales.gains
        self._calibration = self._calibrated()
        self._edges = first_and_last(model.graph, {x.name: x.source for x in self.layers})
        self.quantized_layer = cache(self._quantized_layer)
        self.quantization = cache(self._quantization)
        self.quantized_table = cache(self._quantized_table)
        self._method = lru_cache(1)(self._method_for)

    def _transformed(self, model: onnx.ModelProto) -> onnx.ModelProto:
        precision, model = self.precision, unroll(model)
        if precision.equalize:
            model = self._serializable(equalize(model), "equalized")
        if precision.smoothing is not None:
            model = smooth(model, precision.smoothing, self._inputs, self._threads)
        if precision.activations and precision.activations.wide_shortcuts:
            model = with_own_shortcuts(model)
        return self._serializable(model, "transformed")

    def _serializable(self, model: onnx.ModelProto, name: str) -> onnx.ModelProto:
        """So that ONNX Runtime can be given it, until the next model takes that name."""
        if self.folder and not is_serializable(model):
            move_to_disk(model, (self.folder / f"{name}.data").resolve())
        return model

    def _calibrated(self) -> Calibration:
        used, tensors = self.precision.used, {*self._range_of.values()}
        if not tensors and any(x.activations and not x.rounds_blocks for x in used):
            tensors = self._multiplied
        covariance = any(METHODS[x.weights.rounding].needs_covariance for x in used if x.weights)
        has_biases = any(layer.bias is not None for layer in self.layers)
        is_needed = (tensors or covariance or has_biases) and not self.precision.is_sequential
        layers = self.layers if is_needed else []
        how = self._inputs, self._threads, self._gains, self.folder
        return calibrate(self.model, tensors, layers, covariance, *how)

    def _channel_scales(self, inputs: Inputs, threads: int) -> ChannelScales:
        how, mixed = self.precision.activations, self.precision.mixed
        if not (how and how.per_channel):
            return ChannelScales()
        bits: tuple[int, int] = self._weights.bits, how.bits
        if mixed and mixed.aim == "size":
            bits = min(mixed.widths)
        return choose_channel_scales(self.model, self.layers, self.placement, bits, inputs, threads)

    def widths(self, wanted: Width | None = None) -> dict[str, Width]:
        """The precision's own, or `wanted`, in all but the first and last layers."""
        activations, least = self.precision.activations, self.precision.first_and_last_bits or 0
        wanted = wanted or Width(self._weights.bits, activations.bits if activations else None)
        weights, read = (b and max(b, least) for b in (wanted.weights, wanted.activations))
        edge = Width(weights, read)
        return {each.name: edge if each.name in self._edges else wanted for each in self.layers}

    def quantized(self, widths: Widths) -> onnx.ModelProto:
        return self.written(self.rounded(widths))

    def rounded(self, widths: Widths) -> Rounded:
        if self.precision.is_sequential:
            layers = self._rounded_in_order(widths)
        else:
            layers = self._narrow(self.layers, widths)
        tables = {}
        for node in lookups(self.model.graph):
            name = node.output[0]
            if not (width := self.table_width(name, widths)).weights:
                continue
            # A tied table is rounded as its layer is, so that it is stored once.
            tied = layers.get(self._tied.get(name, ""))
            tables[name] = tied.weights if tied else self.quantized_table(node.input[0], width)
        return Rounded(layers, self.activations(widths), tables)

    def written(self, rounded: Rounded) -> onnx.ModelProto:
        return self._serializable(rounded.applied_to(self.model), "quantized")

    def _rounded_in_order(self, widths: Widths) -> dict[str, QuantizedLayer]:
        narrow = [layer for layer in self.layers if widths[layer.name].weights]
        settings = {layer.name: self.settings(layer, widths[layer.name]) for layer in narrow}
        how = self._tied.values(), self._inputs, self._threads, self.folder
        weights, ranks = round_in_order(self.model, self.layers, settings, *how)
        layers = {}
        for layer in narrow:
            name, width = layer.name, widths[layer.name]
            rank = ranks[name] if self._rounds_blocks(layer, width) else 0
            half = self._half(layer, width)
            layers[name] = QuantizedLayer(layer, weights[name], None, half, block_rank=rank)
        return layers

    def _rounds_blocks(self, layer: Layer, width: Width) -> bool:
        fits = layer.channel_axis == -1 and layer.inputs % ACTIVATION_BLOCK == 0
        return bool(width.activations) and self._precision_of(width).rounds_blocks and fits

    def _narrow(self, layers: Sequence[Layer], widths: Widths) -> dict[str, QuantizedLayer]:
        narrow = (each for each in layers if widths[each.name].weights)
        return {each.name: self.quantized_layer(each, widths[each.name]) for each in narrow}

    @property
    def table_bits(self) -> int | None:
        """The width of embedding tables, if they are narrowed."""
        return self._weights.bits if self.precision.embeddings else None

    def table_width(self, lookup: str, widths: Widths) -> Width:
        width = widths.get(tensor_key(lookup), Width(self.table_bits, None))
        if width.weights and lookup in self._tied:
            return replace(width, weights=widths[self._tied[lookup]].weights or width.weights)
        return width

    def _precision_of(self, width: Width) -> Precision:
        return self.precision if width.pattern is None else self.precision.layers[width.pattern]

    def _integer_bits(self, width: Width) -> int | None:
        return width.activations if self._precision_of(width).has_integer_activations else None

    def dynamic_bits(self, layer: Layer, width: Width) -> int | None:
        """Of its source, if the layer itself rounds that: in blocks, or to a narrower float."""
        if self._precision_of(width).rounds_blocks:
            return _BYTE if self._rounds_blocks(layer, width) else None
        return None if self._integer_bits(width) else width.activations

    def activations(self, widths: Widths) -> dict[str, Quantization]:
        """A tensor is as wide as the widest layer that owns it, and float is the widest.

        One that no layer multiplies fills at least its byte, since fewer bits would gain nothing.
        """
        found = {}
        for name, owners in self.placement.owners.items():
            shared = self._range_of[name]
            own = widths.get(tensor_key(shared))
            candidates = [own] if own else [widths[layer] for layer in sorted(owners)]
            widest = max(candidates, key=lambda each: self._integer_bits(each) or np.inf)
            if (bits := self._integer_bits(widest)) and shared not in self._calibration.masks:
                least = 0 if shared in self._multiplied else _BYTE
                found[name] = self.quantization(name, max(bits, least), widest.pattern)
        return found

    def source_quantization(self, layer: Layer, width: Width) -> Quantization | None:
        bits = self._integer_bits(width)
        return self.quantization(layer.source, bits, width.pattern) if bits else None

    def weight_bytes(self, layer: Layer, width: Width) -> float:
        """As a library stores them."""
        if not width.weights:
            return layer.size * np.dtype(np.float32).itemsize
        stored = format_of(self._weights_of(width).format, width.weights).stored_bits
        return layer.size * stored / _BYTE

    def _weights_of(self, width: Width) -> Weights:
        return self._precision_of(width).weights or self._weights

    def _quantization(self, tensor: str, bits: int, pattern: str | None) -> Quantization:
        if (how := self._precision_of(Width(None, bits, pattern)).activations) is None:
            raise ValueError("the activations stay in float")
        shared, gain = self._range_of[tensor], self._gains.get(tensor)
        histogram, how = self._calibration.histograms[shared], how.model_copy(update={"bits": bits})
        # The gains leave room above each channel, which the least error would take away.
        limits = self._scales.ranges.get(shared) if how.range == "mse" and bits >= _BYTE else None
        found = Quantization.of(histogram, how, limits)
        return replace(found, gain=gain, is_borrowed=shared != tensor and gain is not None)

    def _quantized_table(self, name: str, width: Width) -> QuantizedWeights:
        table = array_in(self._constants[name])
        return quantized_table(table, self._weights_of(width))

    def settings(self, layer: Layer, width: Width) -> Weights:
        how = self._weights_of(width)
        can_group = layer.is_plain and (width.weights == how.bits or self.precision.is_sequential)
        is_paired = not layer.has_few_inputs and bool(self._integer_bits(width))
        changes = {
            "bits": width.weights,
            "pair_limit": how.pair_limit and is_paired,
            "group_size": how.group_size if can_group else None,
        }
        changes["signed_scales"] = how.signed_scales and bool(changes["group_size"])
        return how.model_copy(update=changes)

    def _method_for(self, layer: Layer, how: Weights) -> Nearest:
        if not layer.has_patches:
            return Nearest()
        is_corrected = how.bias_correction and layer.bias is not None
        return METHODS[how.rounding](self._calibration.moments.get(layer.name), is_corrected)

    def rounded_rows(
        self, layer: Layer, width: Width, rows: np.ndarray, method: Nearest
    ) -> QuantizedWeights:
        how, source = self.settings(layer, width), self.source_quantization(layer, width)
        smallest_scale = np.zeros(layer.outputs)
        if source and source.bits == _BYTE and how.bits <= _BYTE and layer.bias is not None:
            # A channel with next to no weights needs a coarser scale, or its bias would overflow.
            smallest_scale = abs(layer.bias) / (float(source.scale) * LARGEST_BIAS)
        parts = row_slices(layer, how) if self.is_large else [slice(None)]
        return QuantizedWeights.joined(
            [quantize_rows(rows[part], smallest_scale[part], how, method) for part in parts]
        )

    def mean_patch(self, layer: Layer) -> np.ndarray:
        """[group][tap and input], of its source once that is divided by its gain."""
        return self._calibration.moments[layer.name].mean().astype(np.float32)

    def _quantized_layer(self, layer: Layer, width: Width) -> QuantizedLayer:
        how, gain = self._weights_of(width), self._gains.get(layer.source)
        bias, exact = layer.bias, layer.rows_with_gain(gain)
        rows = self.rounded_rows(layer, width, exact, self._method(layer, how))
        if bias is not None and how.bias_correction and layer.has_patches:
            error = (rows.real() - exact).reshape(layer.groups, -1, layer.columns)
            bias = bias - (error @ self.mean_patch(layer)[..., None]).ravel()
        return QuantizedLayer(layer, rows, bias, self._half(layer, width), gain)

    def _half(self, layer: Layer, width: Width) -> type | None:
        how = self._precision_of(width).activations
        if how is None or how.format == "integer":
            return None
        seen = self._calibration.histograms[layer.source]
        half = how.number_format
        if max(-seen.low, seen.high) > float(ml_dtypes.finfo(half.activations).max):
            raise BitsweepError(
                f"Tensor {layer.source!r} grows too large for {half.name}. Use bf16."
            )
        return half.activations

    def alone(
        self,
        layers: Sequence[Layer],
        widths: Widths,
        stored: Mapping[str, Quantization] | None = None,
    ) -> tuple[onnx.ModelProto, list[str]]:
        """These layers quantized side by side, and the float model's tensor for each input.

        Each reads its source as it is `stored`, or else at its own width.
        """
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
            source = self.source_quantization(layer, widths[layer.name])
            if source := source if stored is None else stored.get(layer.source):
                activations[graph.node[own].input[0]] = source
            graph.output.append(onnx.ValueInfoProto(name=layer.output))
        read = dict.fromkeys(name for node in graph.node for name in node.input)
        graph.initializer.extend(constants[name] for name in read if name in constants)
        opsets, version = self.model.opset_import, self.model.ir_version
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=version)
        return insert_qdq(model, self._narrow(layers, widths), activations), sources
