"""Reading an ONNX graph: its attributes, names, constants and readers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper

from bitsweep.graph.external import array_in


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def nested_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and those inside its nodes at any depth."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from nested_graphs(inner)


def nested_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for nested in nested_graphs(graph) for node in nested.node)


def names_defined(graph: onnx.GraphProto) -> set[str]:
    """At any depth."""
    names = {name for node in nested_nodes(graph) for name in node.output if name}
    for nested in nested_graphs(graph):
        names.update(value.name for value in (*nested.input, *nested.initializer))
    return names


def captured(node: onnx.NodeProto) -> list[str]:
    """What its subgraphs read from outside, other than its inputs."""
    outside = (_names_read(body) - names_defined(body) for body in subgraphs(node))
    return sorted(set().union(*outside) - {"", *node.input})


def operands(node: onnx.NodeProto) -> list[str]:
    return [*filter(None, node.input), *captured(node)]


def origin(
    graph: onnx.GraphProto, name: str, through: Collection[str]
) -> tuple[str, onnx.NodeProto | None]:
    """The tensor behind these operators' first inputs, and the node that makes it, if one does."""
    for node in reversed(graph.node):
        if name in node.output:
            if node.op_type not in through:
                return name, node
            name = node.input[0]
    return name, None


def label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or node.output[0]!r}"


def _names_read(graph: onnx.GraphProto) -> set[str]:
    names = {value.name for value in graph.output}
    for node in graph.node:
        names.update(node.input, *map(_names_read, subgraphs(node)))
    return names


class FreshNames:
    """Gives names like those that are asked for, which nothing in the graph has."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._taken = names_defined(graph) | _names_read(graph)
        self._uses: Counter[str] = Counter()

    def __call__(self, name: str) -> str:
        found = name
        while found in self._taken:
            self._uses[name] += 1
            found = f"{name}_{self._uses[name]}"
        self._taken.add(found)
        return found


class GraphIndex:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self._readers = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)
        inner = (_names_read(body) for node in graph.node for body in subgraphs(node))
        self._escaping = {value.name for value in graph.output}.union(*inner)

    def readers(self, name: str) -> list[onnx.NodeProto]:
        """The nodes that need a tensor's values; none if it also leaves the graph."""
        nodes = [] if name in self._escaping else self._readers[name]
        return [node for node in nodes if node.op_type != "Shape"]

    def only_reader(self, name: str) -> onnx.NodeProto | None:
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 else None

    def array(self, name: str) -> np.ndarray:
        return array_in(self.constants[name])
