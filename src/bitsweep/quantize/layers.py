"""Convolutions and matrix products with constant weights, seen alike as matrices."""

import re
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
import onnx

from bitsweep.graph.external import array_in
from bitsweep.graph.reading import GraphIndex, attribute
from bitsweep.quantize.sampling import spread_draw
from bitsweep.quantize.window import Window
from bitsweep.support.errors import BitsweepError

NO_LAYERS = (
    "The model has no convolution or matrix product with constant weights to quantize. "
    "Sweep it with precisions=[fp32]."
)
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_FEW_INPUTS = 4
_TORCH_SCOPES = "pkg.torch.onnx.name_scopes"
_WRAPPERS = re.compile(r"^(module\.)?(network\.)?")


@dataclass(frozen=True, eq=False)
class Layer:
    """`name` is that of the node's output.

    `nodes` end with the Add that holds a MatMul's bias, if there is one.
    """

    nodes: tuple[onnx.NodeProto, ...]
    name: str
    source: str
    weights: onnx.TensorProto
    bias: np.ndarray | None

    @property
    def matrix(self) -> np.ndarray:
        """The weight matrix, as [output][tap][input]. It is read anew, as it may lie on disk."""
        return self.matrix_rows(slice(None))

    def matrix_rows(self, outputs: slice | np.ndarray) -> np.ndarray:
        weights = np.moveaxis(array_in(self.weights), self.output_axis, 0)[outputs]
        return np.ascontiguousarray(np.moveaxis(weights, 1, -1)).reshape(-1, self.taps, self.inputs)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of the weights in the file."""
        return tuple(self.weights.dims)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def outputs(self) -> int:
        return self.shape[self.output_axis]

    @cached_property
    def taps(self) -> int:
        return prod(self.shape[2:])

    @property
    def inputs(self) -> int:
        """Of one group."""
        return self.shape[1 - self.output_axis]

    @property
    def columns(self) -> int:
        return self.taps * self.inputs

    @property
    def node(self) -> onnx.NodeProto:
        return self.nodes[0]

    @property
    def output(self) -> str:
        return str(self.nodes[-1].output[0])

    @property
    def known_as(self) -> str:
        return layer_title(self.node)

    @cached_property
    def output_axis(self) -> int:
        return _output_axis(self.node)

    @cached_property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1)) if self.node.op_type == "Conv" else 1

    @cached_property
    def channel_axis(self) -> int | None:
        """The axis of its source's channels, if its weights can take their scales."""
        if not self.has_patches or attribute(self.node, "transA", 0):
            return None
        return 1 if self.node.op_type == "Conv" else -1

    def scale_by_weight(self, channel_scale: np.ndarray) -> np.ndarray:
        """Its source's channel scale as [output][1][input]."""
        return channel_scale.reshape(self.groups, 1, -1).repeat(self.outputs // self.groups, axis=0)

    def scaled_matrix(self, channel_scale: np.ndarray | None) -> np.ndarray:
        """For a source that was divided by it."""
        return (
            self.matrix
            if channel_scale is None
            else self.matrix * self.scale_by_weight(channel_scale)
        )

    @property
    def has_few_inputs(self) -> bool:
        """First and depthwise layers do. They are cheap and sensitive."""
        return self.inputs <= _FEW_INPUTS

    @property
    def is_plain(self) -> bool:
        """Whether it is one product of a wide matrix with its patches."""
        return self.groups == 1 and self.has_patches and not self.has_few_inputs

    @property
    def has_patches(self) -> bool:
        return self.node.op_type != "ConvTranspose"

    def as_stored(self, matrix: np.ndarray) -> np.ndarray:
        """From [output][tap][any number] back to the axes of the weights in the file."""
        spread = matrix.reshape(len(matrix), *self.shape[2:], -1)
        return np.moveaxis(np.moveaxis(spread, -1, 1), 0, self.output_axis)

    @property
    def patch_key(self) -> str:
        """Layers that multiply the same patches, as attention's three do, have the same."""
        return f"rows of {self.source}" if self.channel_axis == -1 else f"patches of {self.name}"

    def patches(self, source: np.ndarray, most: int | None = None, seed: int = 0) -> np.ndarray:
        """What the matrix is multiplied by, as [group][position][tap and input].

        Of more than `most` positions, a seeded draw is taken.
        """
        if self._window is None:
            return _drawn(self._rows(source), most, seed)[None]
        read = _drawn(self._window.positions(source.shape[:1] + source.shape[2:]), most, seed)
        by_channel = source.swapaxes(0, 1).reshape(self.groups, self.inputs, -1)
        patches = by_channel.take(read, axis=2).transpose(0, 2, 3, 1)
        if any(self._window.pads):
            patches[:, read < 0] = 0
        return patches.reshape(self.groups, -1, self.columns)

    def pooled(self, source: np.ndarray) -> np.ndarray:
        """A source with the same mean patch. It has one position, unless positions differ."""
        if self._window is None:
            mean = self._rows(source).mean(axis=0, keepdims=True, dtype=np.float64)
            return np.asarray(mean if self.channel_axis else mean.T)
        if not self._window.is_pointwise:
            return source
        values = source.reshape(*source.shape[:2], -1)
        mean = np.einsum("ncp->c", values) / np.float32(values[:, 0].size)
        return np.asarray(mean.reshape(1, -1, *[1] * (source.ndim - 2)))

    def mean_patch(self, source: np.ndarray) -> np.ndarray:
        """[group][tap and input]"""
        return np.asarray(self.patches(source).mean(axis=1, dtype=np.float64))

    def _rows(self, source: np.ndarray) -> np.ndarray:
        return (source if self.channel_axis else source.T).reshape(-1, self.inputs)

    @cached_property
    def _window(self) -> Window | None:
        return Window.of(self.node, self.shape[2:]) if self.node.op_type == "Conv" else None


def _drawn(rows: np.ndarray, most: int | None, seed: int) -> np.ndarray:
    return rows if most is None or len(rows) <= most else rows[spread_draw(len(rows), most, seed)]


def layer_title(node: onnx.NodeProto) -> str:
    """What the model's author calls it. An exporter numbers its outputs instead."""
    scopes = next((e.value for e in node.metadata_props if e.key == _TORCH_SCOPES), "")
    modules = re.findall(r"'([^']+)', ", scopes)
    if (weights := node.input[1]).endswith(".weight"):
        modules = [weights.removesuffix(".weight")]
    return _WRAPPERS.sub("", modules[-1]) if modules else str(node.name or node.output[0])


def _output_axis(node: onnx.NodeProto) -> int:
    is_first = node.op_type == "Conv" or (node.op_type == "Gemm" and attribute(node, "transB", 0))
    return 0 if is_first else 1


def find_layers(graph: onnx.GraphProto) -> list[Layer]:
    index = GraphIndex(graph)
    return [_layer_at(index, node) for node in layer_nodes(graph)]


def layer_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that multiply an activation by constant float32 weights, in their order."""
    index = GraphIndex(graph)

    def qualifies(node: onnx.NodeProto) -> bool:
        if node.op_type not in _WEIGHTED or node.input[0] in index.constants:
            return False
        weights = index.constants.get(node.input[1])
        if weights is None or weights.data_type != onnx.TensorProto.FLOAT:
            return False
        return node.op_type != "MatMul" or len(weights.dims) == 2

    return list(filter(qualifies, graph.node))


def _layer_at(index: GraphIndex, node: onnx.NodeProto) -> Layer:
    weights = index.constants[node.input[1]]
    nodes, bias = _with_bias(index, node, weights.dims[_output_axis(node)])
    if not np.isfinite(array_in(weights)).all() or (
        bias is not None and not np.isfinite(bias).all()
    ):
        raise BitsweepError(f"The weights of {node.name or node.output[0]!r} hold NaN or infinity.")
    return Layer(nodes, node.output[0], node.input[0], weights, bias)


def _with_bias(
    index: GraphIndex, node: onnx.NodeProto, channels: int
) -> tuple[tuple[onnx.NodeProto, ...], np.ndarray | None]:
    """The bias counts if it is a constant for each output channel. Any other stays as it is."""
    if node.op_type == "Conv" and not any(node.input[2:]):
        return (node,), np.zeros(channels, np.float32)
    nodes, names, shapes = (node,), node.input[2:], [(channels,), (1, channels)]
    added = index.only_reader(node.output[0])
    if node.op_type == "MatMul" and added and added.op_type == "Add":
        nodes, names, shapes = (node, added), added.input, [(channels,)]  # type: ignore[assignment]
    found = [index.array(name) for name in names if name in index.constants]
    is_plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    if is_plain and found and found[0].shape in shapes:
        return nodes, found[0].ravel()
    return (node,), None
