"""Finds the inputs that index a table, such as token ids, and how far they may go."""

import math
from collections.abc import Iterator, Mapping

import onnx

from bitsweep.graph.external import array_in
from bitsweep.graph.reading import attribute, nested_graphs, subgraphs

_NEVER_LARGER = {
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
    *("Tile", "Slice", "Split", "Concat", "Pad", "Where", "Clip", "Min", "Max", "Abs", "Mod"),
}
_FORGET_VALUES = {
    *("Shape", "Size", "ArgMax", "ArgMin", "NonZero", "Equal"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}
_GATHERS = ("Gather", "GatherElements", "GatherND")
_INDEXED = (*_GATHERS, "ScatterElements", "ScatterND", "OneHot")
_KEEP_SHAPE = ("DequantizeLinear", "Cast", "Identity")
_Offsets = dict[str, float]
"""For each input that a tensor comes from, by how much it may exceed that input."""


def index_spans(model: onnx.ModelProto) -> dict[str, int]:
    """Every whole number from 0 up to an input's span is a valid index wherever it is used."""
    graphs = list(nested_graphs(model.graph))
    constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    shapes = {name: list(tensor.dims) for name, tensor in constants.items()} | {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for graph in graphs
        for value in (*graph.input, *graph.value_info)
        if value.name not in constants and value.type.tensor_type.HasField("shape")
    }
    offsets: dict[str, _Offsets] = {
        value.name: {value.name: 0} for value in model.graph.input if value.name not in constants
    }
    spans: dict[str, float] = {}
    for node in _nodes(model.graph):
        if node.op_type in _KEEP_SHAPE and node.input[0] in shapes:
            shapes.setdefault(node.output[0], shapes[node.input[0]])
        sources = list(node.input)
        if node.op_type in _INDEXED:
            rows = _rows(node, shapes, constants)
            for name, offset in offsets.get(sources.pop(node.op_type != "OneHot"), {}).items():
                spans[name] = min(spans.get(name, math.inf), rows - offset)
        if node.op_type in _FORGET_VALUES:
            continue
        growth = _growth(node, constants)
        merged: _Offsets = {}
        for source in sources:
            for name, offset in offsets.get(source, {}).items():
                merged[name] = max(merged.get(name, 0), offset + growth)
        offsets |= dict.fromkeys(node.output, merged)
    return {name: int(span) for name, span in spans.items() if span >= 1}


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """In the order in which they run."""
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _nodes(inner)
        yield node


def _rows(
    node: onnx.NodeProto, shapes: Mapping[str, list[int]], constants: Mapping[str, onnx.TensorProto]
) -> int:
    """0 if they are not known."""
    if node.op_type == "OneHot":
        depth = constants.get(node.input[1])
        return 0 if depth is None else int(array_in(depth).item())
    if not (table := shapes.get(node.input[0])):
        return 0
    if node.op_type not in ("GatherND", "ScatterND"):
        return int(table[attribute(node, "axis", 0)])
    axes = (shapes.get(node.input[1]) or [0])[-1] or len(table)
    return min(table[attribute(node, "batch_dims", 0) :][:axes])


def _growth(node: onnx.NodeProto, constants: Mapping[str, onnx.TensorProto]) -> float:
    if node.op_type in _NEVER_LARGER or node.op_type in _GATHERS:
        return 0
    if node.op_type == "Add":
        for name in constants.keys() & set(node.input):
            return float(array_in(constants[name]).max(initial=0))
    return math.inf
