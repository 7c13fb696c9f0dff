"""Large embedding tables, rounded like weights. They can be most of a language model's size."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from bitsweep.graph.reading import GraphIndex, attribute
from bitsweep.graph.rewriting import Match, Replacement, rewrite
from bitsweep.quantize.activations.placement import KEEP_VALUES
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.methods.weights import QuantizedWeights, quantize_matrix
from bitsweep.quantize.qdq.insert import dequantized
from bitsweep.quantize.settings import Weights

_FEWEST_ROWS = 2048
"""Smaller tables, such as those of positions, cost little and are sensitive."""
_LOOKING_UP = ("Gather", "GatherElements", "GatherND")


def lookups(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The Gather nodes that read rows of a large table."""
    tables = {
        tensor.name
        for tensor in graph.initializer
        if len(tensor.dims) == 2 and tensor.dims[0] >= _FEWEST_ROWS
        if tensor.data_type == onnx.TensorProto.FLOAT
    }
    gathers = (node for node in graph.node if node.op_type == "Gather")
    return [node for node in gathers if node.input[0] in tables and not attribute(node, "axis", 0)]


def tied_tables(graph: onnx.GraphProto, layers: Sequence[Layer]) -> dict[str, str]:
    """By the output of a lookup: the layer whose weights are the same table."""
    index, tied = GraphIndex(graph), {}
    for node in lookups(graph):
        table = node.input[0]
        for layer in layers:
            is_alike = index.constants[table].dims == [layer.outputs, layer.columns]
            if is_alike and np.array_equal(index.array(table), layer.matrix[:, 0]):
                tied[node.output[0]] = layer.name
    return tied


def tables_behind(graph: onnx.GraphProto) -> dict[str, set[str]]:
    """By tensor: the constants of any size whose looked-up values it holds unchanged."""
    constants = {tensor.name for tensor in graph.initializer if tensor.data_type == tensor.FLOAT}
    found: dict[str, set[str]] = {}
    for node in graph.node:
        if node.op_type in _LOOKING_UP and node.input[0] in constants:
            found[node.output[0]] = {node.input[0]}
        elif node.op_type in KEEP_VALUES:
            found[node.output[0]] = set().union(*(found.get(name, ()) for name in node.input))
    return found


def quantized_table(table: np.ndarray, how: Weights) -> QuantizedWeights:
    how = how.model_copy(update={"pair_limit": False, "per_channel": True})
    return quantize_matrix(table[:, None], 0, how)


def quantize_embeddings(
    model: onnx.ModelProto, tables: Mapping[str, QuantizedWeights]
) -> onnx.ModelProto:
    """`tables` holds each one rounded, by the output of the node that reads it."""

    def look_up(op: Match) -> Replacement:
        if op.name not in tables:
            return None
        weights, name = tables[op.name], op.inputs[0].name
        shape = (len(weights.values), -1) if weights.group_size else (-1,)
        scale, zero = (np.asarray(array).reshape(shape) for array in (weights.scale, weights.zero))
        axes = {"axis": 1, "block_size": weights.group_size} if weights.group_size else {"axis": 0}
        table = dequantized(
            op, name, (weights.values[:, 0], scale, zero.astype(weights.values.dtype)), **axes
        )
        return op.again(table, op.inputs[1])

    return rewrite(model, {"Gather": look_up})
