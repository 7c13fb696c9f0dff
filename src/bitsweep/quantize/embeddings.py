"""Large embedding tables, rounded like weights. They can be most of a language model's size."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx

from bitsweep.models.editing import GraphEditor, attribute
from bitsweep.quantize.placement import KEEP_VALUES
from bitsweep.quantize.weights import NarrowRows, quantize_rows
from bitsweep.settings import Weights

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


def tables_behind(graph: onnx.GraphProto) -> dict[str, set[str]]:
    """By tensor: the constants of any size whose looked-up values it holds unchanged."""
    constants = {each.name for each in graph.initializer if each.data_type == each.FLOAT}
    found: dict[str, set[str]] = {}
    for node in graph.node:
        if node.op_type in _LOOKING_UP and node.input[0] in constants:
            found[node.output[0]] = {node.input[0]}
        elif node.op_type in KEEP_VALUES:
            found[node.output[0]] = set().union(*(found.get(name, ()) for name in node.input))
    return found


def narrow_table(table: np.ndarray, how: Weights) -> NarrowRows:
    how = how.model_copy(update={"pair_limit": False, "per_channel": True})
    return quantize_rows(table[:, None], 0, how)


def quantize_embeddings(
    graph: onnx.GraphProto, how: Weights, narrowed: Callable[[str], NarrowRows] | None = None
) -> None:
    """Edits the graph in place. `narrowed` gives, by name, tables that are already rounded."""
    editor, reading = GraphEditor(graph), {node.output[0] for node in lookups(graph)}
    for node in graph.node:
        if node.output[0] in reading:
            name = node.input[0]
            rows = narrowed(name) if narrowed else narrow_table(editor.array(name), how)
            node.input[0] = _dequantized(editor, name, rows)
        editor.nodes.append(node)
    editor.finish()


def _dequantized(editor: GraphEditor, name: str, rows: NarrowRows) -> str:
    if rows.scale is None or rows.zero is None:
        raise ValueError("only integers are kept in a table")
    shape = (len(rows.values), -1) if rows.group_size else (-1,)
    arrays = (
        rows.values[:, 0],
        rows.scale.reshape(shape),
        np.reshape(rows.zero, shape).astype(rows.values.dtype),
    )
    inputs = [editor.constant(f"{name}_narrow", array) for array in arrays]
    axes = {"axis": 1, "block_size": rows.group_size} if rows.group_size else {"axis": 0}
    return editor.node("DequantizeLinear", inputs, f"{name}_dequantized", **axes)
