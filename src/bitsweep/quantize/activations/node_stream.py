"""A stream that runs node by node, so that a layer's weights can change just before it runs."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from bitsweep.graph.node_runner import NodeRunner, last_readers
from bitsweep.graph.reading import GraphIndex
from bitsweep.quantize.activations.store import ActivationStore
from bitsweep.quantize.activations.walk import Block, Step, cut, nodes_leading_to, steps_of
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.methods.weights import QuantizedWeights
from bitsweep.quantize.parallel import in_parallel


def layer_blocks(graph: onnx.GraphProto, layers: Sequence[Layer]) -> list[Block]:
    """Each layer begins a block, so its source is in the store when the walk yields that."""
    steps = steps_of(nodes_leading_to(graph, (layer.name for layer in layers)), layers)
    starts = [index for index, step in enumerate(steps) if step.layer]
    return cut(steps, starts, {tensor.name for tensor in graph.initializer})


class NodeStream:
    """A layer that is in `weights` by the time that it runs multiplies by those."""

    def __init__(
        self,
        model: onnx.ModelProto,
        batches: Sequence[Sequence[np.ndarray]],
        threads: int,
        folder: Path | None,
        weights: Mapping[str, QuantizedWeights],
    ) -> None:
        # Batches run side by side, as many nodes are too small to share among threads.
        self._at_once = min(threads, len(batches))
        self._index = GraphIndex(model.graph)
        self._runner = NodeRunner(model, threads // self._at_once)
        self._weights, self._batch_count = weights, len(batches)
        self.store = ActivationStore(folder)
        names = [value.name for value in model.graph.input]
        for arrays in batches:
            self.store.append(dict(zip(names, arrays, strict=True)))

    def run(self, block: Block) -> Iterator[dict[str, np.ndarray]]:
        if not block.outputs:
            return
        constants = [self._constants(step) for step in block.steps]
        finished = last_readers([step.node for step in block.steps])

        def outputs(values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            for step, fixed, done in zip(block.steps, constants, finished, strict=True):
                given = [fixed[name] if name in fixed else values[name] for name in step.reads]
                values.update(zip(step.writes, self._runner(step.node, given), strict=True))
                for name in done.difference(block.outputs):
                    values.pop(name, None)
            return {name: values[name] for name in block.outputs}

        batches = (
            {name: self.store.read(name, batch) for name in block.inputs}
            for batch in range(self._batch_count)
        )
        yield from in_parallel(outputs, batches, self._at_once)

    def _constants(self, step: Step) -> dict[str, np.ndarray]:
        constants = {}
        if step.layer and step.layer.name in self._weights:
            stored = step.layer.as_stored(self._weights[step.layer.name].real())
            constants[step.node.input[1]] = np.ascontiguousarray(stored)
        for name in step.reads:
            if name in self._index.constants and name not in constants:
                constants[name] = self._index.array(name)
        return constants
