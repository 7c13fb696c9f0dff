"""Cuts a graph into the blocks that are fitted one after another."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import torch

from bitsweep.graph.node_runner import NodeRunner, last_readers
from bitsweep.graph.reading import GraphIndex, label, operands
from bitsweep.quantize.activations.walk import Block, Step, cut, nodes_leading_to
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.methods.reconstruction.operators import Seen, form_of
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import log

_MOST_LAYERS, _MOST_IN_A_CHAIN = 6, 3
_MOST_BATCH = 32
_MOST_POOLING = 16
"""After more than this, too few values would be left to fit a block's weights by."""


class Network:
    """A graph as far as its last layers, whose outputs are its `ends`.

    `sample` is one batch of inputs. What follows from its shapes alone is among the `constants`.
    ONNX Runtime runs a step that has no torch form, and no gradient passes through it.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        layers: Sequence[Layer],
        sample: Sequence[np.ndarray],
        threads: int,
        device: torch.device,
    ) -> None:
        self.runner, self.device = NodeRunner(model, threads), device
        self.inputs = [value.name for value in model.graph.input]
        self.constants: dict[str, np.ndarray] = {}
        self.sizes = {name: x.size for name, x in zip(self.inputs, sample, strict=True)}
        steps = list(self._traced(model.graph, layers, sample))
        read = {name for step in steps for name in step.reads}
        self.ends = [layer.output for layer in layers if layer.output not in read]
        self.blocks = cut(steps, _starts(steps, self.sizes, self.ends), self.constants, self.ends)

    def multiply_adds(self, layer: Layer) -> int:
        return self.sizes[layer.name] * layer.columns

    def batch_within(self, blocks: Sequence[Block], values: int) -> int:
        """How many samples fill all their tensors with so many values."""
        written = (name for block in blocks for step in block.steps for name in step.writes)
        return min(max(values // sum(map(self.sizes.__getitem__, written)), 1), _MOST_BATCH)

    def _traced(
        self, graph: onnx.GraphProto, layers: Sequence[Layer], sample: Sequence[np.ndarray]
    ) -> Iterator[Step]:
        index, by_name = GraphIndex(graph), {layer.name: layer for layer in layers}
        nodes, values = _in_order(graph, layers), dict(zip(self.inputs, sample, strict=True))
        for node, done in zip(nodes, last_readers(nodes), strict=True):
            names = operands(node)
            self.constants |= {x: index.array(x) for x in names if x in index.constants}
            given = [self.constants[x] if x in self.constants else values[x] for x in names]
            results = dict(zip(filter(None, node.output), self.runner(node, given), strict=True))
            varies = [name not in self.constants for name in names]
            if node.op_type in ("Shape", "Size") or not any(varies):
                self.constants |= results
                continue
            seen = Seen(node, given, list(results.values()), self.runner, self.device)
            step = Step(node, by_name.get(node.output[0]), form_of(seen, not any(varies[1:])))
            if step.layer and not step.form:
                raise BitsweepError(f"{label(node)} cannot be reconstructed. Use `rounding: gptq`.")
            if not step.form:
                log.info("no gradient passes through %s", label(node))
            self.sizes |= {name: array.size for name, array in results.items()}
            values = {name: array for name, array in (values | results).items() if name not in done}
            yield step


def _in_order(graph: onnx.GraphProto, layers: Sequence[Layer]) -> list[onnx.NodeProto]:
    """The nodes that lead to a layer. Those that follow none, such as a mask's, come first."""
    nodes = nodes_leading_to(graph, (layer.output for layer in layers))
    following = {layer.name for layer in layers}
    for node in nodes:
        if following.intersection(operands(node)):
            following.update(node.output)
    return sorted(nodes, key=lambda node: node.output[0] in following)


def _starts(steps: Sequence[Step], sizes: dict[str, int], ends: Sequence[str]) -> Iterator[int]:
    """A block ends where the fewest tensors cross, so a residual branch stays with its shortcut."""
    live: set[str] = set()
    crossing = []
    for step, done in zip(steps, last_readers([step.node for step in steps]), strict=True):
        live = ((live - {*ends}) | {*step.reads, *step.writes}) & sizes.keys() - done
        crossing.append((len(live), sum(map(sizes.__getitem__, live))))
    start = 0
    while start < len(steps):
        yield start
        start = _end(steps, start, crossing, sizes) if steps[start].form else start + 1


def _end(
    steps: Sequence[Step], start: int, crossing: Sequence[tuple[int, int]], sizes: dict[str, int]
) -> int:
    cuts, layers, last, stop = [], 0, 0, start
    unfinished: set[str] = set()
    while stop < len(steps) and steps[stop].form:
        if layer := steps[stop].layer:
            layers, last = layers + 1, sizes[layer.name]
            unfinished.add(layer.output)
        if layers > _MOST_LAYERS:
            break
        unfinished -= {*steps[stop].writes}
        (tensors, values), stop = crossing[stop], stop + 1
        if layers and not unfinished and values * _MOST_POOLING >= last:
            cuts.append((tensors, layers, values, -stop))
    if not cuts or (layers <= _MOST_IN_A_CHAIN and stop < len(steps) and not steps[stop].form):
        return stop
    fewest, first, _, end = min(cuts)
    if first == 1:
        # In a plain chain every place would do, and the narrowest is a bottleneck.
        chain = [
            (values, count, place)
            for tensors, count, values, place in cuts
            if tensors == fewest and count <= _MOST_IN_A_CHAIN
        ]
        _, _, end = min(chain)
    return -end
