"""Rewriting an ONNX graph, node by node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def _names_read(graph: onnx.GraphProto) -> set[str]:
    names = {value.name for value in graph.output}
    for node in graph.node:
        names.update(node.input, *(_names_read(each.g) for each in node.attribute))
    return names


class GraphEditor:
    """Collects `nodes`, old and new, which `finish` puts in place of the graph's."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self.nodes: list[onnx.NodeProto] = []
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self._taken = {name for node in graph.node for name in (*node.input, *node.output)}
        self._taken |= {value.name for value in (*graph.input, *graph.initializer)}
        self._readers = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)
        inner = (_names_read(each.g) for node in graph.node for each in node.attribute)
        self._escaping = {value.name for value in graph.output}.union(*inner)

    def readers(self, name: str) -> list[onnx.NodeProto]:
        """The nodes that need a tensor's values; none if it also leaves the graph."""
        nodes = [] if name in self._escaping else self._readers[name]
        return [node for node in nodes if node.op_type != "Shape"]

    def only_reader(self, name: str) -> onnx.NodeProto | None:
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 else None

    def array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def constant(self, name: str, value: np.ndarray | np.generic) -> str:
        name = self.fresh(name)
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        self.constants[name] = self._graph.initializer[-1]
        return name

    def shared_constant(self, name: str, value: np.ndarray) -> str:
        """As `constant`, but one that has this name and value already is used again."""
        if name in self.constants and (known := self.array(name)).dtype == value.dtype:
            return name if np.array_equal(known, value) else self.constant(name, value)
        return self.constant(name, value)

    def node(self, operator: str, inputs: Sequence[str], name: str, **attributes: Any) -> str:
        """Add a node with a new name like `name`. Attributes that are None are left out."""
        name = self.fresh(name)
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def finish_node(
        self, old: onnx.NodeProto, operator: str, inputs: Sequence[str], **attributes: Any
    ) -> None:
        """Add the node that gives an old node's outputs."""
        self.nodes.append(helper.make_node(operator, inputs, old.output, old.name, **attributes))

    def finish(self) -> None:
        """Constants that nothing reads are dropped."""
        graph = self._graph
        if self.nodes:
            nodes = onnx.GraphProto(node=self.nodes)
            del graph.node[:], graph.value_info[:]
            graph.node.extend(nodes.node)
        needed = _names_read(graph) | {value.name for value in graph.input}
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in needed:
                del graph.initializer[index]
