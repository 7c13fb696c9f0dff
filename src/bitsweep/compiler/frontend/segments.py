"""A language model less its attention: the parts that treat every token alike, as one graph."""

from dataclasses import dataclass

import onnx
import tvm
from onnx import TensorProto, helper

from bitsweep.compiler.frontend.importer import import_onnx
from bitsweep.graph.onnx_file import declared_shape
from bitsweep.results.decoder import POSITIONS, Decoder

_LAST_ROW = "last row"


@dataclass(frozen=True)
class Segments:
    """`main` takes the tokens, their places, each layer's mixed values and the final hidden state.

    It gives each layer's projected values, the final hidden state and the logits.
    """

    module: tvm.IRModule
    decoder: Decoder


def cut_out_attention(model: onnx.ModelProto) -> Segments | None:
    """None for any other kind of model. The model is left as it was."""
    if not (decoder := Decoder.of(model)):
        return None
    tokens, layers = model.graph.input[0], range(decoder.layers)
    rows = [1, declared_shape(tokens)[1]]
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, rows)
        for name in (tokens.name, POSITIONS)
    ]
    inputs += [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [*rows, decoder.width])
        for name in (*map(decoder.mixed, layers), _LAST_ROW)
    ]
    outputs = [*map(decoder.projected, layers), decoder.final, model.graph.output[0].name]
    given, needed, nodes = {value.name for value in inputs}, set(outputs), []
    for original in reversed(model.graph.node):
        if (needed - given).intersection(original.output):
            node = onnx.NodeProto()
            node.CopyFrom(original)
            node.input[:] = [_LAST_ROW if name == decoder.final else name for name in node.input]
            needed.update(node.input)
            nodes.append(node)
    constants = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    graph = helper.make_graph(
        nodes[::-1], "segments", inputs, [onnx.ValueInfoProto(name=n) for n in outputs], constants
    )
    return Segments(
        import_onnx(helper.make_model(graph, opset_imports=model.opset_import)), decoder
    )
