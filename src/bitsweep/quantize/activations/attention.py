"""Attention's queries, keys and values, which are rounded where their layers write them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx

from bitsweep.formats import BYTE_MIDDLE, LARGEST_STEP
from bitsweep.graph.reading import GraphIndex, attribute
from bitsweep.quantize.activations.clipping import Quantization
from bitsweep.quantize.activations.tensor_statistics import TensorStatistics
from bitsweep.quantize.layers import Layer

_MOVING = ("Reshape", "Transpose", "Slice", "Squeeze", "Unsqueeze", "Split", "Gather")
_SMALLEST_SPAN = 1e-8


@dataclass(frozen=True)
class AttentionBlock:
    """`projections` are the layers of its queries, keys and values, or one for all three."""

    projections: tuple[Layer, ...]
    probabilities: str

    @property
    def tensors(self) -> list[str]:
        return [layer.output for layer in self.projections]

    def quantizations(self, statistics: Mapping[str, TensorStatistics]) -> dict[str, Quantization]:
        """Each channel has a scale, but a query's times a key's is the same in all of them.

        So the scores are whole numbers. Only the largest channel has no room above its extremes.
        """
        extremes = [statistics[name].extremes.max(axis=0) for name in self.tensors]
        parts = np.split(extremes[0], 3) if len(extremes) == 1 else extremes
        query, key, value = (np.maximum(x, max(np.median(x), _SMALLEST_SPAN)) for x in parts)
        size, balance = np.sqrt(query * key).max(), np.sqrt(query / key)
        spans = [size * balance, size / balance, np.sqrt(value * value.max())]
        if len(extremes) == 1:
            spans = [np.concatenate(spans)]
        return dict(zip(self.tensors, map(_covering, spans), strict=True))


def _covering(spans: np.ndarray) -> Quantization:
    channel_scale = (spans / spans.max()).astype(np.float32)
    return Quantization(np.float32(spans.max() / LARGEST_STEP), BYTE_MIDDLE, 8, channel_scale)


def find_attention(graph: onnx.GraphProto, layers: Sequence[Layer]) -> list[AttentionBlock]:
    """Those whose projections serve no other block, and are multiplied by no layer."""
    finder = _Finder(graph, layers)
    found = (finder.block_around(node) for node in graph.node if node.op_type == "Softmax")
    blocks = list(filter(None, found))
    uses = Counter(name for block in blocks for name in block.tensors)
    uses.update(layer.source for layer in layers)
    return [block for block in blocks if all(uses[name] == 1 for name in block.tensors)]


class _Finder:
    def __init__(self, graph: onnx.GraphProto, layers: Sequence[Layer]) -> None:
        self._index = GraphIndex(graph)
        self._writers = {name: node for node in graph.node for name in node.output}
        self._dense = {layer.output: layer for layer in layers if layer.channel_axis == -1}

    def block_around(self, softmax: onnx.NodeProto) -> AttentionBlock | None:
        first, second = self._product_before(softmax), self._product_after(softmax)
        if not (first and second) or attribute(softmax, "axis", -1) not in (-1, 3):
            return None
        query, key, value = map(self._projection, (*first.input, second.input[1]))
        if not (query and key and value):
            return None
        if query is key is value and query.outputs % 3 == 0:
            return AttentionBlock((query,), softmax.output[0])
        if len({query, key, value}) == 3 and query.outputs == key.outputs:
            return AttentionBlock((query, key, value), softmax.output[0])
        return None

    def _product_before(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        """Through the masks and the scale, if nothing else needs the scores."""
        scores = node.input[0]
        if not (writer := self._writers.get(scores)) or not self._index.only_reader(scores):
            return None
        if writer.op_type in ("Add", "Reshape") or self._is_scaling(writer):
            return self._product_before(writer)
        return writer if writer.op_type == "MatMul" else None

    def _product_after(self, softmax: onnx.NodeProto) -> onnx.NodeProto | None:
        shares = softmax.output[0]
        readers = self._index.readers(shares)
        if [node.op_type for node in readers] == ["IsNaN", "Where"]:
            shares = readers[1].output[0]
        product = self._index.only_reader(shares)
        is_mixing = product and product.op_type == "MatMul" and product.input[0] == shares
        return product if is_mixing else None

    def _projection(self, name: str) -> Layer | None:
        while name not in self._dense:
            node = self._writers.get(name)
            if not node or not (node.op_type in _MOVING or self._is_scaling(node)):
                return None
            name = node.input[0]
        return self._dense[name]

    def _is_scaling(self, node: onnx.NodeProto) -> bool:
        factor = self._index.constants.get(node.input[-1]) if node.input else None
        return node.op_type in ("Mul", "Div") and factor is not None and prod(factor.dims) == 1
