"""Rewriting an ONNX graph, node by node."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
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


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def nested_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and those inside its nodes at any depth."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from nested_graphs(inner)


def nested_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for each in nested_graphs(graph) for node in each.node)


def names_defined(graph: onnx.GraphProto) -> set[str]:
    """At any depth."""
    names = {name for node in nested_nodes(graph) for name in node.output if name}
    for each in nested_graphs(graph):
        names.update(value.name for value in (*each.input, *each.initializer))
    return names


def operands(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and what its subgraphs read from outside."""
    captured = (sorted(_names_read(each) - names_defined(each)) for each in subgraphs(node))
    return [name for names in (node.input, *captured) for name in names if name]


def label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or node.output[0]!r}"


def _names_read(graph: onnx.GraphProto) -> set[str]:
    names = {value.name for value in graph.output}
    for node in graph.node:
        names.update(node.input, *map(_names_read, subgraphs(node)))
    return names


class GraphEditor:
    """Collects `nodes`, old and new, which `finish` puts in place of the graph's."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self.nodes: list[onnx.NodeProto] = []
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self._taken = names_defined(graph) | _names_read(graph)
        self._uses: Counter[str] = Counter()
        self._readers = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)
        inner = (_names_read(each) for node in graph.node for each in subgraphs(node))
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
        found = name
        while found in self._taken:
            self._uses[name] += 1
            found = f"{name}_{self._uses[name]}"
        self._taken.add(found)
        return found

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
