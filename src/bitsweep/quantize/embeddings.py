"""Large embedding tables, rounded like weights. They can be most of a language model's size."""

from __future__ import annotations

import numpy as np
import onnx

from bitsweep.models.editing import GraphEditor, attribute
from bitsweep.quantize.weights import quantize_rows
from bitsweep.settings import Weights

_FEWEST_ROWS = 2048
"""Smaller tables, such as those of positions, cost little and are sensitive."""


def quantize_embeddings(graph: onnx.GraphProto, how: Weights) -> None:
    """Edits the graph in place."""
    editor = GraphEditor(graph)
    for node in graph.node:
        table = editor.constants.get(node.input[0]) if node.op_type == "Gather" else None
        is_table = table and len(table.dims) == 2 and table.data_type == onnx.TensorProto.FLOAT
        if table and is_table and table.dims[0] >= _FEWEST_ROWS and not attribute(node, "axis", 0):
            node.input[0] = _narrowed(editor, table.name, how)
        editor.nodes.append(node)
    editor.finish()


def _narrowed(editor: GraphEditor, name: str, how: Weights) -> str:
    rows = quantize_rows(
        editor.array(name)[:, None],
        0,
        how.model_copy(update={"pair_limit": False, "per_channel": True}),
    )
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
