"""Cross-layer equalization (Nagel et al., 2019) of convolutions joined by ReLU or by nothing.

A ReLU6 between them becomes a ReLU and a bound for each channel.
"""

import numpy as np
import onnx

from bitsweep.graph.reading import GraphIndex
from bitsweep.graph.rewriting import Match, Replacement, rewrite
from bitsweep.quantize.layers import Layer, find_layers
from bitsweep.quantize.transforms.scales import LARGEST_SCALE, channel_scales, with_constants
from bitsweep.support.steplog import log

_SWEEPS = 10


def _by_input(matrix: np.ndarray, groups: int) -> np.ndarray:
    """A view: [group][output and tap][input]."""
    return matrix.reshape(groups, -1, matrix.shape[2])


def equalize(model: onnx.ModelProto) -> onnx.ModelProto:
    graph, index = model.graph, GraphIndex(model.graph)
    layers = {layer.name: layer for layer in find_layers(graph) if layer.node.op_type == "Conv"}
    pairs = [pair for layer in layers.values() if (pair := _pair(index, layer, layers))]
    matrices = {
        layer.name: layer.matrix.copy() for first, _, second in pairs for layer in (first, second)
    }
    scales = {first.name: np.ones(first.outputs, np.float32) for first, _, _ in pairs}
    for _ in range(_SWEEPS):
        for first, _, second in pairs:
            reading = _by_input(matrices[second.name], second.groups)
            written = abs(matrices[first.name]).max(axis=(1, 2))
            step = np.sqrt(channel_scales(abs(reading).max(axis=1).ravel(), written))
            scale = np.clip(scales[first.name] * step, 1 / LARGEST_SCALE, LARGEST_SCALE)
            step, scales[first.name] = scale / scales[first.name], scale
            matrices[first.name] *= step[:, None, None]
            reading /= step.reshape(second.groups, 1, -1)

    constants = {name: {1: layers[name].as_stored(values)} for name, values in matrices.items()}
    bounds = {}
    for first, between, _ in pairs:
        scale = scales[first.name]
        if any(first.node.input[2:]) and first.bias is not None:
            constants[first.name][2] = first.bias * scale
        if between and between.op_type == "Clip":
            top = index.array(between.input[2])
            bounds[between.output[0]] = top * scale.reshape(-1, *[1] * len(first.shape[2:]))

    def bound(op: Match) -> Replacement:
        return op("Min", op("Relu", op.inputs[0]), bounds[op.name]) if op.name in bounds else None

    log.info("%d pairs of layers equalized", len(pairs))
    return rewrite(with_constants(model, constants), {"Clip": bound})


def _pair(
    index: GraphIndex, first: Layer, layers: dict[str, Layer]
) -> tuple[Layer, onnx.NodeProto | None, Layer] | None:
    between, reader = None, index.only_reader(first.name)
    if reader and _commutes_with_gain(index, reader):
        between, reader = reader, index.only_reader(reader.output[0])
    second = layers.get(reader.output[0]) if reader else None
    return (first, between, second) if second and first.bias is not None else None


def _commutes_with_gain(index: GraphIndex, node: onnx.NodeProto) -> bool:
    bounds = node.input[1:]
    if node.op_type == "Clip" and len(bounds) == 2 and all(b in index.constants for b in bounds):
        return bool(index.array(bounds[0]) == 0)
    return node.op_type in ("Relu", "LeakyRelu")
