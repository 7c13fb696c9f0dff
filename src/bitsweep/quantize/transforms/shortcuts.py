"""Gives layers a copy of a tensor that is also a shortcut, so that only the copy is narrow."""

import onnx
from onnx_ir import Value

from bitsweep.graph.rewriting import Match, Replacement, everywhere, rewrite
from bitsweep.quantize.layers import layer_nodes


def with_own_shortcuts(model: onnx.ModelProto) -> onnx.ModelProto:
    constants = {tensor.name for tensor in model.graph.initializer}
    sums = (x for x in model.graph.node if x.op_type == "Add" and constants.isdisjoint(x.input))
    added = {name for node in sums for name in node.input}
    readers = {node.output[0] for node in layer_nodes(model.graph) if node.input[0] in added}
    copies: dict[Value, Value] = {}

    def read_copy(op: Match) -> Replacement:
        if op.name not in readers:
            return None
        source, *others = op.inputs[: len(op.node.inputs)]
        if source not in copies:
            copies[source] = op("Identity", source, name=f"{source.name}_narrowed")
        return op.again(copies[source], *others)

    return rewrite(model, everywhere(model, read_copy))
