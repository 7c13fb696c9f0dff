"""Forms that TVM's importer would get wrong or crash on: each is respelled, or refused by name."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bitsweep.compiler.resizing import respell_resize
from bitsweep.compiler.spectra import FOURIER, fourier_problem, respell_fourier
from bitsweep.errors import BitsweepError
from bitsweep.models.branches import only_selects, selected
from bitsweep.models.editing import GraphEditor, attribute, attributes_of
from bitsweep.models.onnx_file import tensor_types

_PLAIN_TYPES = (
    "FLOAT DOUBLE FLOAT16 BFLOAT16 BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
)
_PLAIN = {TensorProto.UNDEFINED, *map(TensorProto.DataType.Value, _PLAIN_TYPES.split())}
_FIRST_OUTPUT_ONLY = ("LayerNormalization", "MaxPool")
_RESPELLED = (
    "Resize",
    "Pad",
    "Pow",
    "ConvTranspose",
    "InstanceNormalization",
    "If",
    "OneHot",
    *FOURIER,
)


def inline_constants(graph: onnx.GraphProto) -> None:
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


def respell(model: onnx.ModelProto) -> None:
    """Edits the model in place."""
    graph = _Graph(GraphEditor(model.graph), tensor_types(model))
    edges = {
        value.name: value.type.tensor_type.elem_type
        for value in (*model.graph.input, *model.graph.output)
    }
    read = {name for node in model.graph.node for name in node.input} | edges.keys()
    for node in model.graph.node:
        if node.op_type in _FIRST_OUTPUT_ONLY and read.isdisjoint(filter(None, node.output[1:])):
            del node.output[1:]
        if problem := graph.problem(node, edges):
            raise BitsweepError(
                f"{node.op_type} node {node.name or node.output[0]!r} cannot be compiled: "
                f"{problem}. "
                "Export the model without it."
            )
        if not (node.op_type in _RESPELLED and graph.respelled(node)):
            graph.editor.nodes.append(node)
    graph.editor.finish()


@dataclass
class _Graph:
    editor: GraphEditor
    types: dict[str, tuple[int, list[int | None]]]

    def _kind(self, name: str) -> int:
        return self.types.get(name, (TensorProto.UNDEFINED, []))[0]

    def _shape(self, name: str) -> list[int]:
        shape = self.types.get(name, (0, []))[1]
        return [] if None in shape else [size or 0 for size in shape]

    def _dtype(self, name: str) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(self._kind(name) or TensorProto.FLOAT)

    def _constant(self, node: onnx.NodeProto, index: int) -> np.ndarray | None:
        name = "".join(node.input[index : index + 1])
        return self.editor.array(name) if name in self.editor.constants else None

    def problem(self, node: onnx.NodeProto, edges: dict[str, int]) -> str | None:
        operator, names = node.op_type, (*node.input, *node.output)
        if odd := {edges.get(name) or self._kind(name) for name in names} - _PLAIN:
            return f"it works on {TensorProto.DataType.Name(odd.pop())} tensors"
        if operator in _FIRST_OUTPUT_ONLY and len(node.output) > 1:
            return "only its first output can be computed"
        if attribute(node, "block_size", 0):
            return "it quantizes activations in blocks"
        if operator == "Dropout" and any(node.input[2:]) and self._constant(node, 2) != np.False_:
            return "it may be in training mode"
        if (
            operator == "AveragePool"
            and len(attribute(node, "kernel_shape", ())) > 2
            and attribute(node, "ceil_mode", 0)
            and attribute(node, "count_include_pad", 0)
        ):
            return "in three dimensions, ceil_mode and count_include_pad do not go together"
        if (
            operator == "Reshape"
            and attribute(node, "allowzero", 0)
            and (shape := self._constant(node, 1)) is not None
            and 0 in shape
        ):
            return "its result is empty"
        if operator == "Split" and (parts := self._constant(node, 1)) is not None and 0 in parts:
            return "one of its parts is empty"
        if operator == "Pow" and self._dtype(node.input[0]).kind != "f":
            return "its base is an integer"
        if operator == "Pad" and self._crops_too_much(node):
            return "it crops more than there is"
        if operator == "Unique":
            return "TVM's runtime has no function for it"
        if operator in FOURIER:
            return fourier_problem(self.editor, node, self._shape(node.input[0]))
        if operator == "OneHot" and self._constant(node, 1) is None:
            return "its depth is no constant"
        if operator == "Resize":
            return self._resize_problem(node)
        if (
            operator == "ConvTranspose"
            and attribute(node, "output_shape", None)
            and not self._shape(node.input[0])
        ):
            return "the size of its input is not known"
        return None

    def _crops_too_much(self, node: onnx.NodeProto) -> bool:
        pads, axes, shape = (
            self._constant(node, 1),
            self._constant(node, 3),
            self._shape(node.input[0]),
        )
        if pads is None or not shape:
            return False
        sizes = np.array(shape)[slice(None) if axes is None else axes]
        return bool((sizes + np.minimum(pads, 0).reshape(2, -1).sum(axis=0) <= 0).any())

    def _resize_problem(self, node: onnx.NodeProto) -> str | None:
        if attribute(node, "coordinate_transformation_mode", b"") == b"tf_crop_and_resize":
            return "it crops as it resizes"
        if not self._shape(node.input[0]) or not all(
            name in self.editor.constants for name in node.input[2:] if name
        ):
            return "its sizes are not fixed"
        blends = attribute(node, "mode", b"nearest") != b"nearest"
        return "it blends integers" if blends and self._dtype(node.input[0]).kind != "f" else None

    def respelled(self, node: onnx.NodeProto) -> bool:
        """Whether nodes were added in its place. If not, it may have been edited."""
        editor, source = self.editor, node.input[0]
        if node.op_type == "Resize":
            respell_resize(editor, node, self._shape(source), self._dtype(source))
            return True
        if node.op_type in FOURIER:
            respell_fourier(editor, node, self._shape(source), self._dtype(source))
            return True
        if node.op_type == "If":
            return only_selects(node) and self._select(node)
        if node.op_type == "OneHot":
            self._compare_with_classes(node)
            return True
        if node.op_type == "InstanceNormalization" and self._shape(source):
            self._normalize_axis_by_axis(node)
            return True
        if node.op_type == "Pow" and self._kind(source) not in (0, self._kind(node.input[1])):
            node.input[1] = editor.node("Cast", node.input[1:], source, to=self._kind(source))
        if (
            node.op_type == "Pad"
            and (pads := self._constant(node, 1)) is not None
            and pads.min() < 0
        ):
            before, after = np.split(np.minimum(pads, 0), 2)
            bounds = -before, np.where(after, after, np.iinfo(np.int32).max)
            cuts = [editor.constant(source, each) for each in bounds]
            node.input[0] = editor.node("Slice", [source, *cuts, *node.input[3:]], source)
            node.input[1] = editor.constant(source, np.maximum(pads, 0))
        if node.op_type == "ConvTranspose" and attribute(node, "output_shape", None):
            self._spell_output_shape(node)
            return True
        return False

    def _select(self, node: onnx.NodeProto) -> bool:
        """With an If in the graph, TVM would fuse nothing. It stays if the shapes differ."""
        pairs = list(zip(*selected(node), strict=True))
        kinds = [(self.types.get(one), self.types.get(other)) for one, other in pairs]
        if not all(one and one == other and None not in one[1] for one, other in kinds):
            return False
        scalar = self.editor.constant("scalar", np.zeros(0, np.int64))
        holds = self.editor.node("Reshape", [node.input[0], scalar], node.input[0])
        for name, pair in zip(node.output, pairs, strict=True):
            self.editor.nodes.append(helper.make_node("Where", [holds, *pair], [name], name))
        return True

    def _compare_with_classes(self, node: onnx.NodeProto) -> None:
        """TVM's OneHot has the type of a Python number, whatever that of its values."""
        editor, (indices, depth, values), name = self.editor, node.input, node.output[0]
        count, axis = int(editor.array(depth).item()), attribute(node, "axis", -1)
        after = -axis - 1 if axis < 0 else len(self.types[indices][1]) - axis
        classes = np.arange(count).reshape(-1, *[1] * after)
        whole = editor.node("Cast", [indices], name, to=TensorProto.INT64)
        column = editor.node("Unsqueeze", [whole, editor.constant(name, np.array([axis]))], name)
        matches = [
            editor.node("Equal", [column, editor.constant(name, each)], name)
            for each in (classes, classes - count)
        ]
        on, off = (
            editor.node("Gather", [values, editor.constant(name, np.array(place))], name)
            for place in (1, 0)
        )
        editor.finish_node(node, "Where", [editor.node("Or", matches, name), on, off])

    def _normalize_axis_by_axis(self, node: onnx.NodeProto) -> None:
        """TVM would add a whole plane in one float32 sum, which loses most of its digits."""
        editor, (source, gain, shift) = self.editor, node.input
        rank = len(self._shape(source))

        def op(operator: str, *inputs: str | np.ndarray) -> str:
            names = [
                each if isinstance(each, str) else editor.constant(source, each) for each in inputs
            ]
            return editor.node(operator, names, node.output[0])

        def mean(value: str) -> str:
            for axis in range(2, rank):
                value = op("ReduceMean", value, np.array([axis]))
            return value

        gain, shift = (
            op("Reshape", each, np.array([-1, *[1] * (rank - 2)])) for each in (gain, shift)
        )
        centred = op("Sub", source, mean(source))
        epsilon = np.array(attribute(node, "epsilon", 1e-5), self._dtype(source))
        spread = op("Sqrt", op("Add", mean(op("Mul", centred, centred)), epsilon))
        editor.finish_node(node, "Add", [op("Mul", centred, op("Div", gain, spread)), shift])

    def _spell_output_shape(self, node: onnx.NodeProto) -> None:
        attributes = attributes_of(node)
        size, extent = (np.array(self._shape(name)[2:]) for name in node.input[1::-1])
        stride, dilation, extra = (
            np.array(attributes.get(name, default))
            for name, default in (("strides", 1), ("dilations", 1), ("output_padding", 0))
        )
        spare = (
            stride * (extent - 1)
            + extra
            + (size - 1) * dilation
            + 1
            - attributes.pop("output_shape")[-len(size) :]
        )
        total = np.maximum(spare, 0)
        before = (
            total // 2 if attributes.pop("auto_pad", b"") == b"SAME_UPPER" else total - total // 2
        )
        attributes["pads"] = [*before.tolist(), *(total - before).tolist()]
        attributes["output_padding"] = (extra + total - spare).tolist()
        self.editor.finish_node(node, node.op_type, node.input, **attributes)
