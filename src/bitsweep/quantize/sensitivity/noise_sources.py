"""The places where a quantized model rounds, and a float model that takes each one's error."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx_ir import Value

from bitsweep.graph.reading import FreshNames, attribute, copy_of, origin
from bitsweep.graph.rewriting import Match, Replacement, everywhere, rewrite
from bitsweep.quantize.bit_config import tensor_key
from bitsweep.quantize.embeddings import lookups
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.state import QuantizerState

_PICKING = ("ArgMax", "ArgMin", "TopK")
_KEEP_THE_WINNER = ("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


@dataclass(frozen=True, eq=False)
class Stored:
    """A rounded activation, as the nodes read it that do not multiply it by weights."""

    name: str
    readers: tuple[onnx.NodeProto, ...]

    @property
    def output(self) -> str:
        return self.name

    @property
    def operators(self) -> str:
        return "+".join(dict.fromkeys(node.op_type for node in self.readers))


@dataclass(frozen=True, eq=False)
class Lookup:
    """The rows that `ids` pick from a rounded embedding table."""

    name: str
    table: str
    ids: str
    output: str


NoiseSource = Layer | Stored | Lookup


def noise_sources(state: QuantizerState) -> dict[str, NoiseSource]:
    """In the order of the graph. The keys are those that set each one's bit config."""
    graph, ranges = state.model.graph, state.placement.ranges
    layers = {layer.name: layer for layer in state.layers}
    has_tables = state.table_bits or state.precision.is_sequential
    looked_up = {node.output[0] for node in lookups(graph)} if has_tables else set()
    readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in graph.node:
        for name in dict.fromkeys(node.input[node.output[0] in layers :]):
            # One that takes a later tensor's range is rounded once, which is counted there.
            if ranges.get(name) == name and node.op_type != "Shape":
                readers[name].append(node)
    found: dict[str, NoiseSource] = {}
    for node in graph.node:
        for name in node.input:
            if nodes := readers.pop(name, None):
                found[tensor_key(name)] = Stored(name, tuple(nodes))
        if (name := node.output[0]) in layers:
            found[name] = layers[name]
        elif name in looked_up:
            found[tensor_key(name)] = Lookup(name, node.input[0], node.input[1], name)
    return found


def known_as(state: QuantizerState, sources: Mapping[str, NoiseSource]) -> dict[str, str]:
    """By key: a name in which the model's author would recognize each source."""
    order = {layer.name: index for index, layer in enumerate(state.layers)}

    def label(source: NoiseSource) -> str:
        if isinstance(source, Layer):
            return source.known_as
        if isinstance(source, Lookup):
            return f"embedding table {source.table}"
        owner = state.layers[min(order[name] for name in state.placement.owners[source.name])]
        return f"input of {source.operators} at {owner.known_as}"

    return {key: label(source) for key, source in sources.items()}


def owners_of_noise(state: QuantizerState) -> dict[str, Collection[str]]:
    """By the keys of `noise_sources`: the layers whose bit configs decide each source's."""
    owners: dict[str, Collection[str]] = {}
    for key, source in noise_sources(state).items():
        if isinstance(source, Stored):
            owners[key] = state.placement.owners[source.name]
        else:
            owners[key] = [key] if isinstance(source, Layer) else []
    return owners


def with_noise_inputs(
    state: QuantizerState, sources: Sequence[NoiseSource], outputs: Sequence[int]
) -> tuple[onnx.ModelProto, list[str]]:
    """The float model with only these outputs, and an optional input for each source, which is
    added where it rounds.
    """
    model = copy_of(state.model)
    expose_scores(model.graph, outputs)
    fresh, layers = FreshNames(model.graph), {layer.name for layer in state.layers}
    noises = {source: fresh(f"{source.output}_noise") for source in sources}
    for name in noises.values():
        model.graph.initializer.append(numpy_helper.from_array(np.zeros((), np.float32), name))
        model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    on_reading = {s.name: noise for s, noise in noises.items() if isinstance(s, Stored)}
    on_writing = {s.output: noise for s, noise in noises.items() if not isinstance(s, Stored)}
    noisy: dict[str, Value] = {}

    def disturb(op: Match) -> Replacement:
        inputs = op.inputs[: len(op.node.inputs)]
        known: Any = op.node.graph and op.node.graph.initializers
        for index in range(op.name in layers, len(inputs)):
            if (name := inputs[index] and inputs[index].name) in on_reading:
                if name not in noisy:
                    noisy[name] = op("Add", inputs[index], known[on_reading[name]])
                inputs[index] = noisy[name]
        if op.name in on_writing:
            return op("Add", *op.again(*inputs), known[on_writing[op.name]])
        return None if inputs == list(op.node.inputs) else op.again(*inputs)

    return rewrite(model, everywhere(model, disturb)), list(noises.values())


def expose_scores(graph: onnx.GraphProto, kept: Sequence[int] | None = None) -> None:
    """Replaces each output that names a winner by the scores that it is picked from.

    The difference between two class numbers says nothing about how near a model came.
    With `kept`, the outputs at any other index are dropped.
    """
    fresh = FreshNames(graph)

    def scores(output: str) -> str:
        name, node = origin(graph, output, _KEEP_THE_WINNER)
        if not node or node.op_type not in _PICKING or name != node.output[-1]:
            return output
        if node.op_type == "ArgMin" or not attribute(node, "largest", 1):
            negated = fresh(f"{node.input[0]}_negated")
            graph.node.append(helper.make_node("Neg", node.input[:1], [negated]))
            return negated
        return str(node.input[0])

    indices = range(len(graph.output)) if kept is None else kept
    names = dict.fromkeys([scores(graph.output[index].name) for index in indices])
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
