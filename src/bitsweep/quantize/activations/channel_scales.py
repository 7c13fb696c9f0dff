"""A scale for each channel of an activation, which it is divided by before it is rounded.

The integers keep one scale and zero point, which is all that integer kernels take. The division
joins the requantization of the kernel before, and a layer's weights take the scale back.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from bitsweep.graph.onnx_file import declared_shape, tensor_types
from bitsweep.graph.reading import GraphIndex, attribute
from bitsweep.quantize.activations.channel_spans import choose_spans
from bitsweep.quantize.activations.clipping import Range
from bitsweep.quantize.activations.placement import Placement, channel_axes
from bitsweep.quantize.activations.tensor_statistics import TensorStatistics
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
    statistics: Mapping[str, TensorStatistics],
) -> ChannelScales:
    """`bits` are those of the weights and of the activations."""
    readers: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers:
        readers[layer.source].append(layer)
    scalable = _scalable(model.graph, layers, placement, readers)
    measured = {name: statistics[name] for name in scalable if statistics[name].has_channels}
    for name in _maybe_dynamic(model, channel_axes(placement, layers), measured):
        del measured[name]
    entries = {value.name for value in model.graph.input}
    writers = {name: node for node in model.graph.node for name in node.output}
    scales: dict[str, np.ndarray] = {}
    limits: dict[str, Range] = {}
    for name, ranges in measured.items():
        # A scale on an image would cost a pass of its own, and its colours are alike.
        is_image = len(ranges.shape) == 4 and ranges.shape[ranges.axis] <= _IMAGE_CHANNELS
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


def _scalable(
    graph: onnx.GraphProto,
    layers: Sequence[Layer],
    placement: Placement,
    readers: Mapping[str, Sequence[Layer]],
) -> Iterator[str]:
    """The tensors that stay inside the graph, and whose layers agree on their channels' axis."""
    index = GraphIndex(graph)
    # Calibration covers the whole of a lookup table, and not by channel.
    tables = tables_behind(graph)
    # Weights that several layers share would be stored again for each one's scale.
    uses = Counter(layer.node.input[1] for layer in layers)
    for name in filter(index.readers, placement.ranges):
        if tables.get(name) or any(
            uses[reader.node.input[1]] > 1 for reader in readers.get(name, ())
        ):
            continue
        axes = {layer.channel_axis for layer in readers.get(name, ())}
        if len(axes) <= 1 and None not in axes:
            yield name


def _maybe_dynamic(
    model: onnx.ModelProto,
    axes: Mapping[str, int | None],
    measured: Mapping[str, TensorStatistics],
) -> list[str]:
    """Those whose channels were guessed, along an axis that may grow with the inputs."""
    guessed = [name for name in measured if axes[name] is None]
    if not guessed or all(None not in declared_shape(value)[1:] for value in model.graph.input):
        return []
    shapes = {name: shape for name, (_, shape) in tensor_types(model).items() if shape}
    return [name for name in guessed if name not in shapes or not shapes[name][measured[name].axis]]


def _with_lenders(
    name: str,
    scale: np.ndarray,
    writers: Mapping[str, onnx.NodeProto],
    placement: Placement,
    measured: Mapping[str, TensorStatistics],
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
    measured: Mapping[str, TensorStatistics],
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
