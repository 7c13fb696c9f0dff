"""Opening a user's ONNX file, and what can be told about it without running it."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from bitsweep.graph.external import attach_weights, without_field
from bitsweep.graph.reading import attribute, nested_nodes, origin
from bitsweep.support.errors import BitsweepError

Shapes = Mapping[str, Sequence[int | str]]
"""A size that stays dynamic is its name."""

TensorTypes = dict[str, tuple[int, list[int | None]]]
MICROSOFT = "com.microsoft"
LARGEST_SHAPE_TENSOR = 1024
SIZED_BY_VALUES = {"NonZero", "NonMaxSuppression", "Compress", "Unique"}
_QUANTIZED = {
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
    *("ConvInteger", "MatMulInteger", "MatMulNBits", "QGemm"),
    *("MatMulIntegerToFloat", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
    *("GatherBlockQuantized", "QAttention", "QEmbedLayerNormalization"),
}


def read_structure(path: Path) -> onnx.ModelProto:
    """Leaves external weights on disk."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, OSError) as error:
        raise BitsweepError(f"{path} is not a readable ONNX file. Export it again.") from error
    if not model.graph.output or not real_inputs(model):
        raise BitsweepError(f"{path} holds no graph with inputs and outputs. Export it again.")
    return model


def read_whole(path: Path) -> onnx.ModelProto:
    model = read_structure(path)
    for weights in external_files(model, path):
        if not weights.exists():
            raise BitsweepError(f"{path} keeps its weights in {weights}, which is missing.")
    try:
        attach_weights(model, path.parent)
    except (ValueError, OSError, onnx.checker.ValidationError) as error:
        raise BitsweepError(f"The weights beside {path} cannot be read: {error}") from error
    return model


def default_opset(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    if not versions:
        raise BitsweepError("The model names no ONNX opset. Export it again.")
    return int(versions[0])


def winner_among(model: onnx.ModelProto, output: int = 0) -> int | None:
    """How many scores an output picks from, if it is the index of the highest."""
    graph, reshapes = model.graph, ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")
    name, node = origin(graph, graph.output[output].name, reshapes)
    if not node or node.op_type not in ("ArgMax", "TopK") or name != node.output[-1]:
        return None
    values = (*graph.input, *graph.value_info, *graph.output)
    shape = next((declared_shape(v) for v in values if v.name == node.input[0]), [])
    axis = attribute(node, "axis", 0 if node.op_type == "ArgMax" else -1)
    return shape[axis] if shape and attribute(node, "largest", 1) else None


def external_files(model: onnx.ModelProto, path: Path) -> list[Path]:
    attributes = [attribute.t for node in model.graph.node for attribute in node.attribute]
    entries = [
        e for tensor in (*model.graph.initializer, *attributes) for e in tensor.external_data
    ]
    return sorted({path.parent / entry.value for entry in entries if entry.key == "location"})


def real_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Old files list their weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def declared_shape(value: onnx.ValueInfoProto) -> list[int | None]:
    """A dynamic dimension is None. 0 is an empty axis, as in ONNX Runtime."""
    dims = value.type.tensor_type.shape.dim
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dims]


def tensor_types(model: onnx.ModelProto) -> TensorTypes:
    """Each tensor's element type and shape, as far as they can be inferred."""
    types: TensorTypes = {x.name: (x.data_type, [*x.dims]) for x in model.graph.initializer}
    structure = _without_weights(model)
    del structure.graph.output[:], structure.graph.value_info[:], structure.functions[:]
    inferred = onnx.shape_inference.infer_shapes(structure, data_prop=True).graph
    values = (*inferred.input, *inferred.value_info)
    return {**types, **{v.name: (v.type.tensor_type.elem_type, declared_shape(v)) for v in values}}


def edit_structure(
    model: onnx.ModelProto, edit: Callable[[onnx.ModelProto], onnx.ModelProto]
) -> None:
    """Applies one of ONNX's own functions in place. It is given no weights, which it would copy."""
    edited, graph = edit(_without_weights(model)), model.graph
    stored = {tensor.name for tensor in graph.initializer}
    graph.initializer.extend(x for x in edited.graph.initializer if x.name not in stored)
    del edited.graph.input[len(graph.input) :]
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
        getattr(graph, field).extend(getattr(edited.graph, field))
    del model.opset_import[:]
    model.opset_import.extend(edited.opset_import)


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """They become inputs. Only small constants can be shapes, and those stay."""
    structure = without_field(model, "graph")
    structure.graph.CopyFrom(without_field(model.graph, "initializer"))
    listed = {value.name for value in model.graph.input}
    for tensor in model.graph.initializer:
        if prod(tensor.dims) <= LARGEST_SHAPE_TENSOR:
            structure.graph.initializer.append(tensor)
        elif tensor.name not in listed:
            value = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            structure.graph.input.append(value)
    return structure


def is_batch_inside(value: onnx.ValueInfoProto) -> bool:
    """As in a recurrent network's [steps, batch, features]."""
    dims = value.type.tensor_type.shape.dim
    return [names_batch(dim) for dim in dims[:2]] == [False, True]


def names_batch(dim: onnx.TensorShapeProto.Dimension) -> bool:
    return "batch" in dim.dim_param.lower()


def declared_batch(model: onnx.ModelProto) -> int | None:
    """None if the batch is dynamic. Inputs that share no leading size make one sample together."""
    if any(map(is_batch_inside, real_inputs(model))):
        return 1
    leading = {(declared_shape(value) or [1])[0] for value in real_inputs(model)}
    if None in leading:
        return None
    is_batched = all(len(declared_shape(value)) > 1 for value in real_inputs(model))
    return (leading.pop() or 1) if len(leading) == 1 and is_batched else 1


def is_quantized(model: onnx.ModelProto) -> bool:
    types = {node.op_type for node in nested_nodes(model.graph)}
    types.update(node.op_type for function in model.functions for node in function.node)
    return any(name in _QUANTIZED or name.startswith("QLinear") for name in types)
