"""TVM's ONNX importer, adjusted where its output would hide an operator from our passes."""

import warnings
from collections.abc import Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import onnx
import tvm
from onnx import TensorProto, helper, numpy_helper
from tvm import relax
from tvm.ir import Call, Expr, GenericConst
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from bitsweep.compiler.frontend import recurrent
from bitsweep.compiler.frontend.converters import converted
from bitsweep.compiler.frontend.decoder import Body
from bitsweep.compiler.frontend.guards.checker import Checker
from bitsweep.compiler.frontend.guards.indices import INDEX_GUARDS
from bitsweep.compiler.frontend.guards.sizes import SIZE_GUARDS
from bitsweep.compiler.frontend.open_sizes import converter_of, with_common_sizes, with_named_sizes
from bitsweep.compiler.frontend.ranges import SizeFollower
from bitsweep.compiler.frontend.refusals import refuse_unsupported
from bitsweep.compiler.frontend.rewrites.dequantize import widen_qdq
from bitsweep.compiler.frontend.rewrites.unusual_forms import rewrite_unusual_forms
from bitsweep.compiler.ir import graph
from bitsweep.compiler.ir.constants import HALVES
from bitsweep.compiler.ir.graph import dtype_of, shape_of
from bitsweep.compiler.ir.ranges import Ranges, form_of, variables_of, with_ranges
from bitsweep.compiler.ir.recurrence import GATES
from bitsweep.graph.external import array_in
from bitsweep.graph.onnx_file import declared_shape, default_opset
from bitsweep.graph.rewrites.recurrent import unroll
from bitsweep.results.model import SizeRange
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import last_line


class ImporterError(BitsweepError):
    """TVM's importer failed on a node that was expected to work, unlike one that is refused."""


def import_onnx(
    model: onnx.ModelProto,
    loops: bool = True,
    ranges: Mapping[str, SizeRange] = MappingProxyType({}),
    body: Body | None = None,
) -> tvm.IRModule:
    """The model's shapes must be fixed, but for the sizes that have `ranges`. It may be edited.

    Without `loops`, every recurrent layer is unrolled. A `body` gives a language model its ends.
    """
    _inline_constants(model.graph)
    refuse_unsupported(model := widen_qdq(unroll(model, recurrent.can_loop if loops else None)))
    model = rewrite_unusual_forms(model)
    if body:
        body.add_ends(model.graph)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Renaming name")
        try:
            module = _Importer(ranges, body).from_onnx(model.graph, default_opset(model))
        except tvm.error.OpNotImplemented as error:
            operators = str(error).rpartition(": ")[2]
            raise BitsweepError(
                f"TVM cannot import these operators: {operators}. Export the model without them."
            ) from error
    module["main"] = with_ranges(module["main"], ranges)
    return module


class _Importer(ONNXGraphImporter):
    def __init__(self, ranges: Mapping[str, SizeRange], body: Body | None) -> None:
        super().__init__({}, "float32")
        self._ranges, self._body = ranges, body
        self._follower: SizeFollower | None = None

    def _parse_array(self, tensor: onnx.TensorProto) -> tvm.runtime.Tensor:
        return tvm.runtime.tensor(array_in(tensor))

    def _parse_graph_input(self, whole: onnx.GraphProto) -> None:
        for value in whole.input:
            # TVM would take an empty axis for an open one.
            if 0 in (sizes := declared_shape(value)):
                self._shape[value.name] = sizes
        super()._parse_graph_input(whole)
        if self._ranges or self._body:
            variables = variables_of(list(self._inputs.values()))
            self._follower = SizeFollower(self.bb, Ranges(variables, self._ranges))

    def _check_for_unsupported_ops(self, whole: onnx.GraphProto) -> None:
        others = [node for node in whole.node if node.op_type not in GATES]
        super()._check_for_unsupported_ops(SimpleNamespace(node=others))

    def _construct_nodes(self, whole: onnx.GraphProto) -> None:
        for node in whole.node:
            super()._construct_nodes(SimpleNamespace(node=[node]))
            # An If does not pass through `_convert_operator`.
            for name in node.output if node.op_type == "If" else ():
                self._nodes[name] = with_named_sizes(self.bb, self._nodes[name])
            if self._body:
                self._body.after(node.output[0], self._nodes, self.bb)

    def _convert_operator(
        self, op_name: str, inputs: list[Expr], attrs: dict[str, Any], opset: int
    ) -> Expr:
        checker = Checker(self.bb, self._ranges, op_name, attrs)
        inputs = checker.guarded(INDEX_GUARDS, inputs)
        if op_name == "Clip" and (bounds := _constant_bounds(inputs)):
            return self.bb.normalize(relax.op.clip(inputs[0], *bounds))
        if op_name == "Clip" and (narrowed := self._clip_before_quantizing(inputs)) is not None:
            return narrowed
        if (
            self._follower
            and (known := self._follower.converted(op_name, inputs, attrs)) is not None
        ):
            return self.bb.normalize(known)
        if op_name == "Min" and len(inputs) == 2 and isinstance(inputs[1], GenericConst):
            return self.bb.normalize(relax.op.minimum(*inputs))
        if op_name == "Max" and _is_floor(inputs):
            return self.bb.normalize(relax.op.maximum(*inputs))
        if op_name == "Cast" and attrs["to"] == onnx.TensorProto.FLOAT and _is_half(inputs[0]):
            # TVM would fold the cast of a constant, and with it the weights' width.
            return self.bb.normalize(relax.op.astype(inputs[0], "float32"))
        if op_name == "Cast" and attrs["to"] == TensorProto.INT8 and _fits_a_byte(inputs[0]):
            # TVM would add a dozen operators for values that overflow.
            return self.bb.normalize(relax.op.astype(inputs[0], "int8"))
        if op_name in GATES:
            return self.bb.normalize(recurrent.convert(self.bb, op_name, inputs, attrs))
        if op_name in ("Conv", "MaxPool", "AveragePool"):
            _make_padding_explicit(inputs, attrs)
        node = attrs["tvm_custom"]["name"]
        try:
            inputs = with_common_sizes(self.bb, op_name, checker.guarded(SIZE_GUARDS, inputs))
            if (result := converted(op_name, inputs, attrs)) is not None:
                return self.bb.normalize(result)
            if convert := converter_of(op_name, inputs):
                result = convert(self.bb, inputs, attrs)
            else:
                result = super()._convert_operator(op_name, inputs, attrs, opset)
            return with_named_sizes(self.bb, self.bb.normalize(result))
        except Exception as error:
            cause = last_line(error)
            raise ImporterError(f"TVM cannot import {op_name} node {node!r}: {cause}") from error

    def _clip_before_quantizing(self, inputs: list[Expr]) -> Expr | None:
        """A Clip on quantized integers narrows them, as one on the floats before does."""
        source, bounds = inputs[0], [inputs[1], inputs[2]]
        if graph.op_name(source) != "quantize":
            return None
        real, *parameters = source.args
        if not all(isinstance(each, GenericConst) for each in (*parameters, *bounds)):
            return None
        scale, zero, low, high = (each.value.numpy() for each in (*parameters, *bounds))
        if isinstance(real, GenericConst):
            return self.bb.normalize(relax.op.clip(source, int(low.item()), int(high.item())))
        if scale.size > 1 or zero.size > 1 or dtype_of(real) != "float32":
            return None
        limits = ((bound.item() - zero.item()) * scale.item() for bound in (low, high))
        clipped = self.bb.normalize(relax.op.clip(real, *limits))
        return self.bb.normalize(Call(source.op, [clipped, *parameters], source.attrs))


def _is_floor(inputs: list[Expr]) -> bool:
    """Whether a tensor is only kept above a positive number, as a scale is."""
    bounds = [each for each in inputs if isinstance(each, GenericConst) and shape_of(each) == ()]
    return (
        len(inputs) == 2
        and len(bounds) == 1
        and bounds[0] is inputs[1]
        and bool(inputs[1].value.numpy() > 0)
    )


def _fits_a_byte(value: Expr) -> bool:
    return graph.op_name(value) == "clip" and [x.value for x in value.args[1:]] == [-128, 127]


def _is_half(value: Expr) -> bool:
    return isinstance(value.ty, relax.TensorType) and dtype_of(value) in HALVES


def _constant_bounds(inputs: list[Expr]) -> list[float] | None:
    if dtype_of(inputs[0]) != "float32":
        return None
    bounds = [-np.inf, np.inf]
    for index in (0, 1):
        bound = inputs[index + 1]
        if isinstance(bound, GenericConst):
            bounds[index] = float(bound.value.numpy().item())
        elif bound is not None:
            return None
    return bounds if bounds[0] <= bounds[1] else None


def _make_padding_explicit(inputs: list[Expr], attrs: dict[str, Any]) -> None:
    mode, shape = attrs.get("auto_pad"), form_of(inputs[0])
    if mode not in (b"SAME_UPPER", b"SAME_LOWER") or not shape or min(shape[2:]) < 0:
        return
    size = np.array(attrs.get("kernel_shape") or inputs[1].ty.shape.values[2:], np.int64)
    stride, dilation = (np.array(attrs.get(name, 1)) for name in ("strides", "dilations"))
    extent = np.array(shape[2:])
    total = np.maximum((-(-extent // stride) - 1) * stride + (size - 1) * dilation + 1 - extent, 0)
    before = total // 2 if mode == b"SAME_UPPER" else total - total // 2
    attrs["pads"] = (*before.tolist(), *(total - before).tolist())
    del attrs["auto_pad"]


def _inline_constants(graph: onnx.GraphProto) -> None:
    """Constant nodes become initializers, as TVM reads only one of their forms."""
    for index in reversed(range(len(graph.node))):
        if (node := graph.node[index]).op_type != "Constant":
            continue
        value = helper.get_attribute_value(node.attribute[0])
        if not isinstance(value, TensorProto):
            dtype = np.int64 if "int" in node.attribute[0].name else np.float32
            value = numpy_helper.from_array(np.array(value, dtype))
        graph.initializer.append(value)
        graph.initializer[-1].name = node.output[0]
        del graph.node[index]
