"""The walk over a model, which calibration, Qronos and reconstruction all take.

The graph is cut into blocks. Every calibration input passes through one block before any enters
the next, so only the tensors that cross a cut are kept. A method chooses the cuts, gives a stream
for each model that it runs, and acts in the body of its loop over `walk`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import onnx

from bitsweep.graph import external
from bitsweep.graph.reading import operands
from bitsweep.quantize.activations.store import ActivationStore
from bitsweep.quantize.layers import Layer

_BLOCK_SHARE = 1 / 8


@dataclass(frozen=True, eq=False)
class Step:
    """A node, and the layer that it is. `form` computes it in torch, for reconstruction."""

    node: onnx.NodeProto
    layer: Layer | None = None
    form: Callable[..., Any] | None = None

    @cached_property
    def reads(self) -> list[str]:
        return operands(self.node)

    @cached_property
    def writes(self) -> list[str]:
        return list(filter(None, self.node.output))


@dataclass(frozen=True, eq=False)
class Block:
    """`live` are the tensors that exist by its end, and that a later block reads."""

    steps: Sequence[Step]
    inputs: Sequence[str]
    outputs: Sequence[str]
    live: Collection[str] = ()

    @property
    def layers(self) -> list[Layer]:
        return [step.layer for step in self.steps if step.layer]

    def before(self, layer: Layer) -> Block:
        """The part that gives one of its layers its source."""
        count = [step.layer for step in self.steps].index(layer)
        return Block(self.steps[:count], self.inputs, [layer.source])


class Stream(Protocol):
    """The activations of one model, float or quantized, on their way through the blocks."""

    @property
    def store(self) -> ActivationStore: ...

    def run(self, block: Block) -> Iterable[Mapping[str, np.ndarray]]:
        """The block's outputs for one batch after another, from its inputs in the store."""


def walk(
    blocks: Iterable[Block], floats: Stream, quantized: Stream | None = None
) -> Iterator[Block]:
    """Yields each block once the float model has run it, and before the quantized model does."""
    for block in blocks:
        _advance(floats, block)
        yield block
        if quantized and block.live:
            _advance(quantized, block)
            quantized.store.keep_only(block.live)
        floats.store.keep_only(block.live)


def _advance(stream: Stream, block: Block) -> None:
    for outputs in stream.run(block):
        stream.store.append(outputs)


def steps_of(nodes: Iterable[onnx.NodeProto], layers: Iterable[Layer]) -> list[Step]:
    by_name = {layer.name: layer for layer in layers}
    return [Step(node, by_name.get(node.output[0])) for node in nodes]


def nodes_leading_to(graph: onnx.GraphProto, tensors: Iterable[str]) -> list[onnx.NodeProto]:
    needed, nodes = set(tensors), []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(operands(node))
            nodes.append(node)
    return nodes[::-1]


def starts_by_size(model: onnx.ModelProto, steps: Sequence[Step]) -> list[int]:
    """Where to cut so that each block fits one ONNX file, with room for its statistics."""
    if not external.is_large(model):
        return [0]
    sizes = {tensor.name: external.stored_bytes(tensor) for tensor in model.graph.initializer}
    starts, held = [0], 0
    for index, step in enumerate(steps):
        size = sum(sizes.get(name, 0) for name in step.reads)
        if size and held and held + size > _BLOCK_SHARE * external.MOST_INLINE_BYTES:
            starts.append(index)
            held = 0
        held += size
    return starts


def cut(
    steps: Sequence[Step],
    starts: Iterable[int],
    constants: Collection[str],
    ends: Collection[str] = (),
) -> list[Block]:
    """Blocks that begin at these steps. `ends` are outputs although no step reads them."""
    last_read = {name: index for index, step in enumerate(steps) for name in step.reads}
    computed = {name for step in steps for name in step.writes}
    live = {name for name in last_read if name not in computed and name not in constants}
    blocks = []
    for start, stop in pairwise(sorted({0, *starts, len(steps)})):
        inside = steps[start:stop]
        read = dict.fromkeys(name for step in inside for name in step.reads)
        written = [name for step in inside for name in step.writes]
        inputs = [name for name in read if name in live]
        live = {name for name in (*live, *written) if last_read.get(name, 0) >= stop}
        outputs = [name for name in written if name in live or name in ends]
        blocks.append(Block(inside, inputs, outputs, live))
    return blocks
