"""A file that computes in half precision becomes one that only takes and gives it."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bitsweep.graph.external import array_in
from bitsweep.graph.onnx_file import real_inputs
from bitsweep.graph.reading import FreshNames, nested_graphs
from bitsweep.support.errors import BitsweepError

HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_WIDENING = ("Cast", "DequantizeLinear")


def computes_in_halves(model: onnx.ModelProto) -> bool:
    """Halves that are only ever widened, as stored weights are, do not count."""
    graph = model.graph
    halves = {value.name for value in graph.input if value.type.tensor_type.elem_type in HALVES}
    halves |= {tensor.name for tensor in graph.initializer if tensor.data_type in HALVES}
    for node in graph.node:
        if node.op_type not in _WIDENING and halves.intersection(node.input):
            return True
        if any(
            _names_half(attribute) or attribute.t.data_type in HALVES
            for attribute in node.attribute
        ):
            halves.update(node.output)
    return False


def compute_in_float32(model: onnx.ModelProto) -> None:
    """Edits the model in place. Its inputs and outputs keep their types."""
    graph, fresh = model.graph, FreshNames(model.graph)
    inputs, outputs = (
        {
            value.name: (fresh(f"{value.name}_float"), value.type.tensor_type.elem_type)
            for value in values
            if value.type.tensor_type.elem_type in HALVES
        }
        for values in (real_inputs(model), graph.output)
    )
    for name, (_, kind) in (outputs | inputs).items():
        if kind == TensorProto.BFLOAT16:
            raise BitsweepError(
                f"The model takes or gives bfloat16, in {name!r}. Export it with float32 there."
            )
    inside = {name: wide for name, (wide, _) in (outputs | inputs).items()}
    for nested in nested_graphs(graph):
        _widen(nested, inside, is_inner=nested is not graph)
    for name, (wide, _) in reversed(inputs.items()):
        graph.node.insert(0, _cast(name, wide, TensorProto.FLOAT))
    graph.node.extend(_cast(wide, name, kind) for name, (wide, kind) in outputs.items())


def _cast(source: str, result: str, to: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [result], to=to)


def _names_half(attribute: onnx.AttributeProto) -> bool:
    return attribute.name in ("to", "dtype", "output_dtype", "precision") and attribute.i in HALVES


def _widen(graph: onnx.GraphProto, renamed: dict[str, str], is_inner: bool) -> None:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type in HALVES:
            values = array_in(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in filter(_names_half, attributes):
        attribute.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.output, *graph.value_info):
        is_edge = value.name in renamed and not is_inner
        if value.type.tensor_type.elem_type in HALVES and not is_edge:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
