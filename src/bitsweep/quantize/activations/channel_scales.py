"""A scale for each channel of an activation, which it is divided by before it is rounded.

The integers keep one scale and zero point, which is all that integer kernels take. The division
joins the requantization of the kernel before, and a layer's weights take the scale back.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from bitsweep.data.inputs import Inputs
from bitsweep.graph.reading import GraphIndex, attribute
from bitsweep.quantize.activations.channel_ranges import ChannelRanges, measure_channels
from bitsweep.quantize.activations.channel_spans import choose_spans
from bitsweep.quantize.activations.clipping import Range
from bitsweep.quantize.activations.placement import Placement
from bitsweep.quantize.embeddings import tables_behind
from bitsweep.quantize.layers import Layer
from bitsweep.support.steplog import log

_IMAGE_CHANNELS = 4


@dataclass(frozen=True)
class ChannelScales:
    """By tensor: its scales, shaped to broadcast to it, and its range after the division."""

    scales: Mapping[str, np.ndarray] = field(default_factory=dict)
    ranges: Mapping[str, Range] = field(default_factory=dict)


def choose_channel_scales(
    model: onnx.ModelProto,
    layers: Sequence[Layer],
    placement: Placement,
    bits: tuple[int, int],
    inputs: Inputs,
    threads: int,
) -> ChannelScales:
    """`bits` are those of the weights and of the activations."""
    readers: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers:
        readers[layer.source].append(layer)
    axes = dict(_channel_axes(model.graph, layers, placement, readers))
    measured = measure_channels(model, axes, inputs, threads) if axes else {}
    entries = {value.name for value in model.graph.input}
    writers = {name: node for node in model.graph.node for name in node.output}
    scales: dict[str, np.ndarray] = {}
    limits: dict[str, Range] = {}
    for name, ranges in measured.items():
        # A scale on an image would cost a pass of its own, and its colours are alike.
        is_image = len(ranges.shape) == 4 and len(ranges.total) <= _IMAGE_CHANNELS
        if placement.ranges[name] != name or (is_image and name in entries):
            continue
        if not (spans := choose_spans(ranges, readers[name], bits)):
            continue
        size = float(spans.sizes.max())
        scale = ranges.spread(spans.sizes / size).astype(np.float32)
        if found := _with_lenders(name, scale, writers, placement, measured):
            scales |= found
            limits[name] = -spans.negative * size, (1 - spans.negative) * size
    log.info("%d of %d tensors get a scale for each channel", len(scales), len(placement.ranges))
    return ChannelScales(scales, limits)


def _channel_axes(
    graph: onnx.GraphProto,
    layers: Sequence[Layer],
    placement: Placement,
    readers: Mapping[str, Sequence[Layer]],
) -> Iterator[tuple[str, int | None]]:
    """For the tensors that stay inside the graph, and whose layers agree on one."""
    index, by_name = GraphIndex(graph), {layer.name: layer for layer in layers}
    # Calibration covers the whole of a lookup table, and not by channel.
    tables = tables_behind(graph)
    # Weights that several layers share would be stored again for each one's scale.
    uses = Counter(layer.node.input[1] for layer in layers)
    for name in filter(index.readers, placement.ranges):
        if tables.get(name) or any(
            uses[reader.node.input[1]] > 1 for reader in readers.get(name, ())
        ):
            continue
        if axes := {layer.channel_axis for layer in readers.get(name, ())}:
            if len(axes) == 1 and None not in axes:
                yield name, axes.pop()
        else:
            is_convolved = any(by_name[owner].channel_axis == 1 for owner in placement.owners[name])
            yield name, 1 if is_convolved else None


def _with_lenders(
    name: str,
    scale: np.ndarray,
    writers: Mapping[str, onnx.NodeProto],
    placement: Placement,
    measured: Mapping[str, ChannelRanges],
) -> dict[str, np.ndarray] | None:
    """The tensors that take this one's range need its scales too. None if one cannot have them."""
    found = {name: scale}
    node = writers.get(name)
    for position, source in enumerate(node.input if node else ()):
        if node is None or placement.ranges.get(source, source) == source:
            continue
        if not measured.keys() >= {source, name}:
            return None
        moved = _before(node, position, scale, measured, name)
        earlier = moved is not None and _with_lenders(source, moved, writers, placement, measured)
        if not earlier:
            return None
        found |= earlier
    return found


def _before(
    node: onnx.NodeProto,
    position: int,
    scale: np.ndarray,
    measured: Mapping[str, ChannelRanges],
    result: str,
) -> np.ndarray | None:
    """The scale of a moving operator's input, if it falls on that input's channels."""
    source, shape = measured[node.input[position]], measured[result].shape
    everywhere = np.broadcast_to(scale, shape)
    if node.op_type == "MaxPool":
        return scale if scale.ndim == len(shape) - 1 else None
    if node.op_type == "Concat":
        if not measured.keys() >= {*node.input}:
            return None
        axis = attribute(node, "axis", 0)
        ends = np.cumsum([measured[part].shape[axis] for part in node.input])
        everywhere = np.split(everywhere, ends, axis)[position]
    elif node.op_type == "Transpose":
        order = attribute(node, "perm", range(len(shape))[::-1])
        everywhere = everywhere.transpose(np.argsort(order))
    by_channel = np.moveaxis(everywhere.reshape(source.shape), source.axis, 0)
    by_channel = by_channel.reshape(len(by_channel), -1)
    return source.spread(by_channel[:, 0].copy()) if not np.ptp(by_channel, axis=1).any() else None
