"""The one constant folder for ONNX. It folds shape computations too, in one pass.

ONNX Runtime computes the constants, as ONNX's Python evaluator lacks or misreads some operators.
"""

from collections.abc import Iterable, Mapping
from math import prod

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bitsweep.graph.fp16 import HALVES
from bitsweep.graph.node_runner import NodeRunner
from bitsweep.graph.onnx_file import LARGEST_SHAPE_TENSOR, default_opset
from bitsweep.graph.reading import FreshNames, GraphIndex, attribute, operands, subgraphs
from bitsweep.support.errors import BitsweepError

_FOLDED_ELEMENTS = 2**26
_KEPT = {
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Dropout", "Bernoulli"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial"),
}
_MOVES = {"Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"}
_DYNAMIC = -(2**62)
"""In a partly known shape, this number and those below it each stand for a dynamic dimension."""

Dims = list[int | str | None]


class Folder:
    """Visits the nodes in order, and keeps in `nodes` those that it cannot compute."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, graph = model, model.graph
        self.nodes: list[onnx.NodeProto] = []
        self.fresh, self._index = FreshNames(graph), GraphIndex(graph)
        self.types = {value.name: value.type for value in (*graph.input, *graph.value_info)}
        for tensor in graph.initializer:
            self.types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        self._opset = default_opset(model)
        self._folded: dict[str, np.ndarray] = {}
        self._partial: dict[str, np.ndarray] = {}
        self._dynamic_dims: dict[str | tuple[str, int], int] = {}
        self._runner = NodeRunner(model, threads=1)

    def fold(self) -> None:
        """Edits the model in place. Nodes that nothing reads may be left."""
        graph = self.model.graph
        self.visit_all(graph.node)
        nodes = onnx.GraphProto(node=self.nodes).node
        made = [name for node in nodes for name in node.output if name in self.types]
        outputs = {value.name for value in graph.output}
        inferred = [
            helper.make_value_info(name, self.types[name]) for name in made if name not in outputs
        ]
        read = outputs.union(*map(operands, nodes))
        needed = (name for name in self._folded if name in read)
        graph.initializer.extend(numpy_helper.from_array(self._folded[n], n) for n in needed)
        del graph.node[:], graph.value_info[:]
        graph.node.extend(nodes)
        graph.value_info.extend(inferred)

    def visit_all(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for node in nodes:
            self.visit(node)

    def visit(self, node: onnx.NodeProto) -> None:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            self.define(node.output[0], numpy_helper.to_array(node.attribute[0].t))
            return
        if node.op_type == "Reshape":
            self._spell_dynamic_shape(node)
        self._infer(node)
        if (results := self._computed(node)) is not None:
            for name, array in zip(filter(None, node.output), results, strict=True):
                self.define(name, array)
        elif not self._follow_shape(node):
            self.keep(node)

    def keep(self, node: onnx.NodeProto) -> None:
        self.nodes.append(node)

    def is_constant(self, name: str) -> bool:
        return name in self._folded or name in self._index.constants

    def value(self, name: str) -> np.ndarray:
        return self._folded[name] if name in self._folded else self._index.array(name)

    def define(self, name: str, array: np.ndarray) -> str:
        self._folded[name] = array
        self.types[name] = helper.make_tensor_type_proto(_element_type(array), array.shape)
        return name

    def element_type(self, name: str) -> int:
        return self.types[name].tensor_type.elem_type if name in self.types else 0

    def dims(self, name: str) -> Dims | None:
        """A dynamic dimension is its name, or None. The whole is None if the rank is unknown."""
        return _dims(self.types[name]) if name in self.types else None

    def run(self, node: onnx.NodeProto, given: Mapping[str, np.ndarray]) -> list[np.ndarray] | None:
        """None if ONNX Runtime cannot run the node on these, or gives anything but tensors."""
        try:
            results = self._runner(node, map(given.get, operands(node)))
        except BitsweepError:
            return None
        return results if all(isinstance(result, np.ndarray) for result in results) else None

    def _infer(self, node: onnx.NodeProto) -> None:
        names = [name for name in node.input if name]
        if subgraphs(node) or node.domain or not all(name in self.types for name in names):
            return
        data = {
            name: numpy_helper.from_array(self.value(name), name)
            for name in names
            if self.is_constant(name) and self._count(name) <= LARGEST_SHAPE_TENSOR
        }
        types = {"": onnx.TypeProto(), **{name: self.types[name] for name in names}}
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opset)
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        except (
            onnx.defs.SchemaError,
            onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError,
        ):
            # Running the model reports this, with the sizes that it met.
            return
        for name, kind in found.items():
            if name and _detail(_dims(kind)) >= _detail(self.dims(name)):
                self.types[name] = kind

    def _count(self, name: str) -> int:
        """Of elements, taking dynamic dimensions for 1."""
        return prod(size for size in self.dims(name) or () if isinstance(size, int))

    def _computed(self, node: onnx.NodeProto) -> list[np.ndarray] | None:
        names = operands(node)
        if node.op_type in _KEPT or not all(map(self.is_constant, names)):
            return None
        # Half-precision weights stay narrow, as dequantized ones do.
        if node.op_type == "Cast" and self.element_type(names[0]) in HALVES:
            return None
        if max(map(self._count, node.output)) > max([_FOLDED_ELEMENTS, *map(self._count, names)]):
            return None
        return self.run(node, {name: self.value(name) for name in names})

    def _shape(self, name: str) -> np.ndarray | None:
        if (dims := self.dims(name)) is None:
            return None
        codes = self._dynamic_dims
        sizes = [
            size
            if isinstance(size, int)
            else codes.setdefault(size or (name, i), _DYNAMIC - len(codes))
            for i, size in enumerate(dims)
        ]
        return np.array(sizes, np.int64)

    def _follow_shape(self, node: onnx.NodeProto) -> bool:
        """Whether the outputs became constants, as the fixed sizes of a dynamic shape do."""
        results, source = None, "".join(node.input[:1])
        if node.op_type == "Shape" and (shape := self._shape(source)) is not None:
            results = [shape[attribute(node, "start", 0) : attribute(node, "end", None)]]
        elif node.op_type == "Size" and (shape := self._shape(source)) is not None:
            results = None if (shape <= _DYNAMIC).any() else [np.asarray(shape.prod())]
        elif node.op_type == "Cast" and attribute(node, "to", 0) == TensorProto.INT64:
            results = [self._partial[source]] if source in self._partial else None
        elif node.op_type in _MOVES:
            moved = node.input if node.op_type == "Concat" else [source]
            given = {name: self._partial[name] for name in moved if name in self._partial}
            rest = [name for name in operands(node) if name not in given]
            if given and all(map(self.is_constant, rest)):
                results = self.run(node, given | {name: self.value(name) for name in rest})
        if results is None:
            return False
        named = dict(zip(node.output, results, strict=True))
        if any((array <= _DYNAMIC).any() for array in results):
            self._partial |= named
            return False
        for name, array in named.items():
            self.define(name, array)
        return True

    def _spell_dynamic_shape(self, node: onnx.NodeProto) -> None:
        """In a Reshape, 0 can stand for a dynamic dimension that stays put, and -1 for another."""
        wanted, had = self._partial.get(node.input[1]), self._shape(node.input[0])
        if wanted is None or had is None or 0 in wanted:
            return
        sizes = wanted.copy()
        for axis, (new, old) in enumerate(zip(wanted, had, strict=False)):
            if new == old and new <= _DYNAMIC:
                sizes[axis] = 0
        if (sizes < 0).sum() <= 1:
            node.input[1] = self.define(self.fresh(node.input[1]), np.maximum(sizes, -1))
            del node.attribute[:]


def _element_type(array: np.ndarray) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def _dims(kind: onnx.TypeProto) -> Dims | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    return [d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in dims]


def _detail(dims: Dims | None) -> int:
    return -1 if dims is None else sum(isinstance(size, int) for size in dims)
