"""From a decoder as torch exports it, with a stand-in for each attention, to its normal form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper
from onnx_ir import Value
from onnxscript import TapeBuilder

from bitsweep.graph.normal_form import normalize
from bitsweep.graph.reading import FreshNames, attribute
from bitsweep.graph.rewriting import Builder, Match, rewrite
from bitsweep.results.decoder import (
    DECODER_KEY,
    GRAPH_KEY,
    LENGTH_AXIS,
    POSITIONS,
    AttentionNodes,
    Decoder,
    DecoderGraph,
)

DOMAIN = "bitsweep"
_MASKED = np.float32(-1e9)


def normal_decoder(
    exported: onnx.ModelProto, decoder: Decoder, attentions: Sequence[AttentionNodes]
) -> onnx.ModelProto:
    """`exported` takes the tokens and their positions. It is edited.

    Its attentions are cut out while it is simplified, so that the tensors around them stay.
    """
    graph, sizes = exported.graph, {}
    shapes: dict[str, Any] = {value.name: [1, LENGTH_AXIS] for value in graph.input}
    for index in reversed(range(len(graph.node))):
        if (node := graph.node[index]).domain != DOMAIN:
            continue
        attention = attentions[attribute(node, "layer", 0)]
        heads, _, _, value_size = sizes[attention] = attribute(node, "sizes", ())
        shapes[attention.mixed] = [1, LENGTH_AXIS, heads, value_size]
        kind = TensorProto.FLOAT
        graph.input.append(helper.make_tensor_value_info(attention.mixed, kind, [None] * 4))
        graph.output.extend(helper.make_tensor_value_info(x, kind, None) for x in attention.sources)
        ends = zip((*node.input, attention.mixed), (*attention.sources, *node.output), strict=True)
        links = [helper.make_node("Identity", [a], [b]) for a, b in ends]
        del graph.node[index]
        for link in links:
            graph.node.insert(index, link)
    standard = [opset for opset in exported.opset_import if opset.domain != DOMAIN]
    exported.ClearField("opset_import")
    exported.opset_import.extend(standard)
    model = ir.serde.deserialize_model(
        normal := normalize(rewrite(exported, {"MatMul": _outer_product}), shapes)
    )
    _close(
        model.graph,
        FreshNames(normal.graph),
        {attention: sizes[attention] for attention in attentions},
    )
    result = ir.serde.serialize_model(model)
    marks = DecoderGraph(attentions=tuple(attentions))
    helper.set_model_props(
        result, {DECODER_KEY: decoder.model_dump_json(), GRAPH_KEY: marks.model_dump_json()}
    )
    return result


def _outer_product(op: Match) -> Value | None:
    """Rotary embedding's angles are one, and its frequencies must not be taken for weights."""
    left, right = (list(value.shape or ()) for value in op.inputs[:2])
    is_outer = min(len(left), len(right)) > 1 and left[-1] == 1
    return op("Mul", *op.inputs[:2]) if is_outer else None


def _close(graph: ir.Graph, fresh: FreshNames, sizes: dict[AttentionNodes, Sequence[int]]) -> None:
    """Computes the positions and the attentions, which were further inputs."""
    tape, (tokens, *given) = TapeBuilder(), graph.inputs
    op, named = Builder(tape, fresh, "attention", {}), {x.name: x for x in (*given, *graph.outputs)}
    length = op("Gather", op("Shape", tokens), np.array(1))
    positions = op("Unsqueeze", op("Range", np.array(0), length, np.array(1)), [0])
    made = {POSITIONS: positions}
    masks = {window: _mask(op, positions, window) for window in sorted({x.window for x in sizes})}
    for attention, numbers in sizes.items():
        op.name = f"{attention.mixed}.part"
        made[attention.mixed] = _attention(
            op, attention, numbers, [named[x] for x in attention.sources], masks
        )
    del graph.outputs[1:]
    for name, value in made.items():
        named[name].replace_all_uses_with(value)
        graph.inputs.remove(named[name])
        value.name, value.type, value.shape = name, named[name].type, named[name].shape
    graph.extend(tape.nodes)
    for constant in tape.initializers:
        graph.register_initializer(constant)
    graph.sort()


def _mask(op: Builder, positions: Value, window: int) -> Value:
    distance = op("Sub", op("Transpose", positions), positions)
    seen = op("GreaterOrEqual", distance, np.array(0))
    if window:
        seen = op("And", seen, op("Less", distance, np.array(window)))
    return op("Where", seen, np.float32(0), _MASKED)


def _attention(
    op: Builder,
    attention: AttentionNodes,
    sizes: Sequence[int],
    tensors: list[Value],
    masks: dict[int, Value],
) -> Value:
    (heads, key_heads, size, value_size), (query, key, value) = sizes, tensors
    key = op("Transpose", key, perm=[0, 1, 3, 2])
    if heads > key_heads:
        query = op("Reshape", query, [0, key_heads, heads // key_heads, -1, size])
        key, value = (op("Unsqueeze", tensor, [2]) for tensor in (key, value))
    scores = op("Mul", op("MatMul", query, key), np.float32(attention.scale))
    if attention.softcap:
        cap = np.float32(attention.softcap)
        scores = op("Mul", op("Tanh", op("Div", scores, cap)), cap)
    mixed = op("MatMul", op("Softmax", op("Add", scores, masks[attention.window])), value)
    if heads > key_heads:
        mixed = op("Reshape", mixed, [0, heads, -1, value_size])
    # A quantizer moves its roundings up through a transpose, but not through this.
    return op("Identity", op("Transpose", mixed, perm=[0, 2, 1, 3]))
