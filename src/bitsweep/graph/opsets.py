"""Moves a model to another opset, with what ONNX's converter would lose or change."""

import onnx
import onnx.inliner
import onnx.version_converter
from onnx_ir import Value

from bitsweep.graph.onnx_file import MICROSOFT, default_opset, edit_structure
from bitsweep.graph.reading import nested_graphs, nested_nodes
from bitsweep.graph.rewrites.attention import rewrite_attention
from bitsweep.graph.rewriting import Match, rewrite
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import last_line

_GROUP_NORM_BY_CHANNEL = 21
"""Before this opset, GroupNormalization has one scale for each group."""
_FIRST_WITH_ATTENTION = 23
_UNOFFICIAL_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization")


def inline_functions(model: onnx.ModelProto) -> None:
    """Edits the model in place."""
    if not model.functions:
        return
    imported = {entry.domain for entry in model.opset_import}
    for entry in (entry for function in model.functions for entry in function.opset_import):
        if entry.domain not in imported:
            imported.add(entry.domain)
            model.opset_import.append(entry)
    try:
        model.CopyFrom(onnx.inliner.inline_local_functions(model, convert_version=True))
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise BitsweepError(
            f"The model's functions cannot be inlined ({last_line(error)}). Export it without them."
        ) from error


def convert_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """The model, which may be edited, must have no functions."""
    if (present := default_opset(model)) == opset:
        return model
    if present < _GROUP_NORM_BY_CHANNEL <= opset:
        model = rewrite(model, {"GroupNormalization": _group_norm}, nested=True)
    if opset < _FIRST_WITH_ATTENTION <= present:
        model = rewrite_attention(model)
    hidden = _hide_unofficial_norms(model)
    standard = {node.op_type for node in nested_nodes(model.graph) if not node.domain}
    newer = {("", name) for name in standard if not onnx.defs.has(name, opset)}
    try:
        if newer:
            # The standard defines most new operators by older ones, given their inputs' types.
            model = onnx.inliner.inline_selected_functions(
                _typed(model), sorted(newer), False, True
            )
        edit_structure(model, lambda bare: onnx.version_converter.convert_version(bare, opset))
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise BitsweepError(
            f"The model cannot be converted from opset {present} to {opset} "
            f"({last_line(error)}). Export it at opset {opset}."
        ) from error
    for node in nested_nodes(model.graph):
        if node.op_type in hidden:
            node.domain = ""
    return model


def _hide_unofficial_norms(model: onnx.ModelProto) -> set[str]:
    """ONNX Runtime's optimizer writes them into opsets that lack them, which the converter refuses.

    They move to its own domain, in place, and their operators are returned.
    """
    opset, hidden = default_opset(model), set()
    for node in nested_nodes(model.graph):
        if node.op_type in _UNOFFICIAL_NORMS and not onnx.defs.has(node.op_type, opset):
            node.domain = MICROSOFT
            hidden.add(node.op_type)
    if hidden and all(entry.domain != MICROSOFT for entry in model.opset_import):
        model.opset_import.add(domain=MICROSOFT, version=1)
    return hidden


def _typed(model: onnx.ModelProto) -> onnx.ModelProto:
    """The inliner looks for types among the values only, where weights are not listed."""
    typed = onnx.shape_inference.infer_shapes(model)
    for graph in nested_graphs(typed.graph):
        graph.value_info.extend(
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            for tensor in graph.initializer
        )
    return typed


def _group_norm(op: Match) -> Value:
    source, *affine = op.node.inputs
    groups = op("Reshape", source, [0, op.attribute("num_groups", 1), -1])
    normal = op("InstanceNormalization", groups, *affine, epsilon=op.attribute("epsilon"))
    return op("Reshape", normal, op("Shape", source))
