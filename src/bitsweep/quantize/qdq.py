"""Rewrites a float graph into standard QuantizeLinear and DequantizeLinear form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper

from bitsweep.models.editing import GraphEditor
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.placement import KEEP_VALUES
from bitsweep.quantize.ranges import Quantization
from bitsweep.quantize.weights import NarrowRows

LARGEST_BIAS = 2**30
"""Half of int32, which leaves the other half for the sum."""
_MOVING = (*KEEP_VALUES, "Resize", "Slice", "Split", "Gather", "Expand", "Tile")
"""ONNX Runtime runs these on the integers around them, and fails to load 4-bit ones."""


@dataclass(frozen=True, eq=False)
class NarrowLayer:
    """`half` is the type that the layer's source is cast to and back from."""

    layer: Layer
    weights: NarrowRows
    bias: np.ndarray | None
    half: type | None = None


def insert_qdq(
    graph: onnx.GraphProto,
    layers: Mapping[str, NarrowLayer],
    activations: Mapping[str, Quantization],
) -> None:
    """Edits the graph in place. Its outputs stay unrounded."""
    editor = GraphEditor(graph)
    moving = [node for node in graph.node if node.op_type in _MOVING]
    moved = {name for node in moving for name in (*node.input, *node.output)}

    def round_trip(name: str) -> str:
        return _round_trip(editor, name, activations[name], name in moved)

    dequantized = {v.name: round_trip(v.name) for v in graph.input if v.name in activations}
    added = {each.layer.output: each for each in layers.values() if len(each.layer.nodes) > 1}
    for node in graph.node:
        if narrow := layers.get(node.output[0]):
            _narrow_operands(editor, node, narrow, activations.get(node.input[0]))
        elif (narrow := added.get(node.output[0])) and narrow.bias is not None:
            index = int(node.input[0] == narrow.layer.name)
            node.input[index] = editor.constant(node.input[index], narrow.bias)
        node.input[:] = [dequantized.get(name, name) for name in node.input]
        editor.nodes.append(node)
        for name in node.output:
            if name in activations:
                dequantized[name] = round_trip(name)
    editor.finish()


def _round_trip(editor: GraphEditor, name: str, how: Quantization, is_moved: bool) -> str:
    own_types: dict[int, type] = {8: np.uint8, 16: np.uint16}
    if not is_moved:
        own_types[4] = ml_dtypes.uint4
    scale = editor.constant(f"{name}_scale", how.scale)
    zero = editor.constant(f"{name}_zero", np.array(how.zero, own_types.get(how.bits, np.uint8)))
    source = name
    if how.bits not in own_types:
        bounds = (how.scale * np.float32(level - how.zero) for level in (0, 2**how.bits - 1))
        limits = [editor.constant(f"{name}_limit", bound) for bound in bounds]
        source = editor.node("Clip", [name, *limits], f"{name}_clipped")
    stored = editor.node("QuantizeLinear", [source, scale, zero], f"{name}_quantized")
    return editor.node("DequantizeLinear", [stored, scale, zero], f"{name}_dequantized")


def _dequantize(
    editor: GraphEditor, name: str, arrays: tuple[np.ndarray, np.ndarray, np.ndarray], **axes: int
) -> str:
    parts = zip(("quantized", "scale", "zero"), arrays, strict=True)
    inputs = [editor.shared_constant(f"{name}_{part}", array) for part, array in parts]
    return editor.node("DequantizeLinear", inputs, f"{name}_dequantized", **axes)


def _narrow_operands(
    editor: GraphEditor, node: onnx.NodeProto, narrow: NarrowLayer, source: Quantization | None
) -> None:
    if narrow.half:
        to = helper.np_dtype_to_tensor_dtype(np.dtype(narrow.half))
        half = editor.node("Cast", node.input[:1], f"{node.input[0]}_half", to=to)
        node.input[0] = editor.node("Cast", [half], f"{half}_widened", to=TensorProto.FLOAT)
    node.input[1] = _weights(editor, node.input[1], narrow.layer, narrow.weights)
    if narrow.bias is not None and len(narrow.layer.nodes) == 1:
        name = "".join(node.input[2:]) or f"{node.output[0]}_bias"
        node.input[2:] = [_bias(editor, name, narrow.bias, narrow.weights, source)]


def _weights(editor: GraphEditor, name: str, layer: Layer, rows: NarrowRows) -> str:
    values = layer.as_stored(rows.values)
    if rows.scale is None:
        half = editor.constant(f"{name}_half", values)
        return editor.node("Cast", [half], f"{name}_widened", to=TensorProto.FLOAT)
    zero = (np.zeros_like(rows.scale) if rows.zero is None else rows.zero).astype(values.dtype)
    if rows.group_size:
        arrays = values, layer.as_stored(rows.scale), layer.as_stored(zero)
        return _dequantize(
            editor, name, arrays, axis=1 - layer.output_axis, block_size=rows.group_size
        )
    arrays = values, rows.scale.squeeze(), zero.squeeze()
    return _dequantize(editor, name, arrays, axis=layer.output_axis)


def _bias(
    editor: GraphEditor, name: str, bias: np.ndarray, rows: NarrowRows, source: Quantization | None
) -> str:
    """In steps of one product, as integer runtimes want it, unless those are too coarse."""
    if source and source.bits >= 8 and rows.scale is not None and not rows.group_size:
        unit = source.scale * rows.scale.squeeze()
        if source.bits > 8:
            # Given a float bias, ONNX Runtime would round it to such steps itself, and overflow.
            unit = np.maximum(unit, abs(bias).max() / np.float32(LARGEST_BIAS), dtype=np.float32)
        steps = np.rint(bias.astype(np.float64) / unit)
        if abs(steps).max() < 2 * LARGEST_BIAS - 1:
            arrays = steps.astype(np.int32), np.asarray(unit), np.zeros_like(unit, np.int32)
            return _dequantize(editor, name, arrays, axis=0)
    return editor.constant(name, bias)
