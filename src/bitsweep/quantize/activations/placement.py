"""Which tensors of a float graph become integers."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from bitsweep.quantize.activations.attention import AttentionBlock, find_attention
from bitsweep.quantize.layers import Layer

KEEP_VALUES = ("MaxPool", "Concat", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze")
_COMBINE_VALUES = ("AveragePool", "GlobalAveragePool", "ReduceMean")
_FUSED_AFTER_CONCAT = ("BatchNormalization", "Relu", "Clip")


def first_and_last(graph: onnx.GraphProto, sources: Mapping[str, str]) -> set[str]:
    """The layers that have no other before them, or none after. Each comes with its source."""
    names = set(sources)
    after_a_layer: set[str] = set()
    before_a_layer: set[str] = set()
    for node in graph.node:
        if node.output[0] in names or after_a_layer.intersection(node.input):
            after_a_layer.update(filter(None, node.output))
    for node in reversed(graph.node):
        if node.output[0] in names or before_a_layer.intersection(node.output):
            before_a_layer.update(filter(None, node.input))
    inner = {name for name in names & before_a_layer if sources[name] in after_a_layer}
    return names - inner


@dataclass(frozen=True)
class Placement:
    """By each activation to quantize: the tensor whose range it takes, and the layers that own it.

    A tensor belongs to the layers that multiply it. If there are none, it belongs to those that it
    is pooled or joined for, and to the convolution that it is added to. Those of the blocks of
    `attention` belong to the layers that write them.
    """

    ranges: dict[str, str] = field(default_factory=dict)
    owners: dict[str, set[str]] = field(default_factory=dict)
    attention: Sequence[AttentionBlock] = ()


def place_tensors(
    graph: onnx.GraphProto, layers: Sequence[Layer], with_attention: bool = True
) -> Placement:
    """The tensors that are stored between integer kernels.

    Values that exist only inside one, such as a convolution's sum before its residual add and
    ReLU, are not rounded.
    """
    constants = {tensor.name for tensor in graph.initializer}
    readers = Counter(name for n in graph.node if n.op_type != "Shape" for name in n.input)
    readers.update(value.name for value in graph.output)
    weighted = [layer.node for layer in layers]
    convolutions = {n.output[0]: i for i, n in enumerate(weighted) if n.op_type == "Conv"}
    ranges = {node.input[0]: node.input[0] for node in weighted}
    rounded_later: set[str] = set()
    multiplying: dict[str, set[str]] = defaultdict(set)
    served: dict[str, set[str]] = defaultdict(set)
    for layer in layers:
        multiplying[layer.source].add(layer.name)

    def owners(name: str) -> set[str]:
        return multiplying.get(name) or served[name]

    for node in reversed(graph.node):
        stored: list[str] = []
        is_rounded = node.output[0] in ranges or node.output[0] in rounded_later
        serving = owners(node.output[0])
        if node.op_type == "Add" and not constants.intersection(node.input):
            fusable = [name for name in node.input if name in convolutions and readers[name] == 1]
            if fusable:
                host = max(fusable, key=convolutions.__getitem__)
                stored, serving = [name for name in node.input if name != host], {host}
        elif node.op_type in _FUSED_AFTER_CONCAT and is_rounded:
            rounded_later.add(node.input[0])
            served[node.input[0]] |= serving
        elif node.op_type == "Concat" and is_rounded:
            stored = list(node.input)
        elif node.output[0] in ranges and node.op_type in KEEP_VALUES + _COMBINE_VALUES:
            stored = [node.input[0]]
        if node.op_type in KEEP_VALUES and node.output[0] in ranges:
            # With one range on both sides, the values are rounded only once.
            ranges |= {name: ranges[node.output[0]] for name in stored if readers[name] == 1}
        for name in stored:
            ranges.setdefault(name, name)
            served[name] |= serving
    ranges = {name: source for name, source in ranges.items() if name not in constants}
    found = find_attention(graph, layers) if with_attention else []
    blocks = [block for block in found if ranges.keys().isdisjoint(block.tensors)]
    for layer in (layer for block in blocks for layer in block.projections):
        ranges[layer.output], served[layer.output] = layer.output, {layer.name}
    return Placement(ranges, {name: owners(source) for name, source in ranges.items()}, blocks)


def channel_axes(placement: Placement, layers: Sequence[Layer]) -> dict[str, int | None]:
    """By each activation to quantize: the axis of its channels, where its layers tell one."""
    by_name = {layer.name: layer for layer in layers}
    multiplied: dict[str, set[int | None]] = defaultdict(set)
    for layer in layers:
        multiplied[layer.source].add(layer.channel_axis)
    multiplied.update((name, {-1}) for block in placement.attention for name in block.tensors)

    def axis(name: str) -> int | None:
        if axes := multiplied.get(name):
            return next(iter(axes)) if len(axes) == 1 else None
        is_convolved = any(by_name[owner].channel_axis == 1 for owner in placement.owners[name])
        return 1 if is_convolved else None

    return {name: axis(name) for name in placement.ranges}
