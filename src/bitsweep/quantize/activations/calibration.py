"""Running statistics of a model's tensors, whose size does not depend on the number of inputs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

import numpy as np
import onnx

from bitsweep.data.inputs import Inputs
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.graph.reading import GraphIndex, copy_of
from bitsweep.quantize.activations.clipping import Histogram
from bitsweep.quantize.activations.store import ActivationStore
from bitsweep.quantize.activations.walk import Block, cut, starts_by_size, steps_of, walk
from bitsweep.quantize.embeddings import tables_behind
from bitsweep.quantize.layers import Layer
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import Progress

_PATCHES_PER_INPUT = 512
_PATCHES_AT_ONCE = 1024
"""Adding fewer to a large covariance would spend the time on reading and writing it."""


class Moments:
    """The mean of a layer's patches and, if asked for, their covariance."""

    def __init__(self, layer: Layer, with_covariance: bool) -> None:
        self._layer, self._with_covariance = layer, with_covariance
        self._inputs, self.samples = 0, 0
        self._total: np.ndarray = np.zeros((), np.float64)
        self._waiting: list[np.ndarray] = []
        self._origin = self._sum = self._products = np.zeros((), np.float32)
        self._mean: np.ndarray | None = None
        self._store: ActivationStore | None = None

    def add(self, source: np.ndarray) -> None:
        self._total = np.add(
            self._total, source, out=self._total if self._inputs else None, dtype=np.float64
        )
        self._inputs += 1
        if self._with_covariance:
            self._waiting.append(self._layer.patches(source, _PATCHES_PER_INPUT, self._inputs))
            if sum(patches.shape[1] for patches in self._waiting) >= _PATCHES_AT_ONCE:
                self._multiply()

    def _multiply(self) -> None:
        patches = np.concatenate(self._waiting, axis=1)
        self._waiting.clear()
        if not self.samples:
            # Products about a point near the mean keep their digits in float32.
            self._origin = patches.mean(axis=1, keepdims=True)
            self._products = np.zeros((len(patches), *patches.shape[2:] * 2), np.float32)
        patches -= self._origin
        self._sum = self._sum + patches.sum(axis=1)
        for products, group in zip(self._products, patches, strict=True):
            products += group.T @ group
        self.samples += patches.shape[1]

    def finish(self, store: ActivationStore) -> None:
        """After the last input. The products, which are large, go to the store."""
        if not np.isfinite(self._total).all():
            raise not_finite(self._layer.source)
        if self._waiting:
            self._multiply()
        self._mean, self._store = self.mean(), store
        store.append({self._layer.name: self._products})
        self._total = self._products = np.zeros((), np.float32)

    def mean(self) -> np.ndarray:
        """[group][tap and input]"""
        if self._mean is not None:
            return self._mean
        return self._layer.patches(self._total / self._inputs).mean(axis=1)

    def covariance(self, centred: bool) -> np.ndarray:
        """[group][tap and input][tap and input], about the mean or about zero."""
        if self._waiting:
            self._multiply()
        shift = self._sum / self.samples
        products = self._store.read(self._layer.name, 0) if self._store else self._products
        result = products / self.samples - shift[:, :, None] * shift[:, None]
        mean = self._origin[:, 0] + shift
        return result if centred else result + mean[:, :, None] * mean[:, None]


@dataclass(frozen=True)
class Calibration:
    """Histograms by tensor, and moments by layer. `masks` hold minus infinity."""

    histograms: dict[str, Histogram]
    moments: dict[str, Moments]
    masks: set[str]


def calibrate(
    model: onnx.ModelProto,
    tensors: Collection[str],
    layers: Sequence[Layer],
    with_covariance: bool,
    inputs: Inputs,
    threads: int,
    channel_scales: Mapping[str, np.ndarray] = MappingProxyType({}),
    folder: Path | None = None,
) -> Calibration:
    """Histograms of these tensors, and moments of these layers' sources.

    Each is first divided by its channel scale, if any. What passes the memory goes to `folder`.
    """
    if not tensors and not layers:
        return Calibration({}, {}, set())
    histograms = {name: Histogram() for name in tensors}
    moments = {layer.name: Moments(layer, with_covariance) for layer in layers if layer.has_patches}
    patched = [layer for layer in layers if layer.has_patches]

    def measure(values: Mapping[str, np.ndarray]) -> None:
        values = {
            name: x / channel_scales[name] if name in channel_scales else x
            for name, x in values.items()
        }
        for name in values.keys() & histograms.keys():
            histograms[name].add(values[name])
        for layer in patched:
            if layer.source in values:
                moments[layer.name].add(values[layer.source])

    steps, constants = steps_of(model.graph.node, layers), GraphIndex(model.graph).constants
    blocks = cut(steps, starts_by_size(model, steps), constants)
    names = {*tensors, *(layer.source for layer in layers)}
    floats = _MeasuredStream(model, blocks, names, measure, inputs, threads, folder)
    covariances = ActivationStore(folder)
    for block in walk(blocks, floats):
        measured = floats.measured_in(block)
        for layer in patched:
            if layer.source in measured:
                moments[layer.name].finish(covariances)
    masks = {name for name, histogram in histograms.items() if histogram.low == -np.inf}
    for layer in layers:
        if layer.source in masks:
            raise not_finite(layer.source)
    _cover_tables(model.graph, histograms)
    return Calibration(histograms, moments, masks)


class _MeasuredStream:
    """The float model, as a session for each block. `measure` sees the named tensors in passing."""

    def __init__(
        self,
        model: onnx.ModelProto,
        blocks: Sequence[Block],
        names: set[str],
        measure: Callable[[Mapping[str, np.ndarray]], None],
        inputs: Inputs,
        threads: int,
        folder: Path | None,
    ) -> None:
        self._model, self._blocks, self._names, self._measure = model, blocks, names, measure
        self._inputs, self._threads = inputs, threads
        self._progress, self._done = Progress(len(inputs) * len(blocks), "inputs measured"), 0
        self.store = ActivationStore(folder)

    def measured_in(self, block: Block) -> set[str]:
        made = [name for step in block.steps for name in step.writes]
        if block is self._blocks[0]:
            made += [value.name for value in self._model.graph.input]
        return self._names.intersection(made)

    def run(self, block: Block) -> Iterator[dict[str, np.ndarray]]:
        # The model's own inputs are decoded again, so one block needs no store at all.
        stored, measured = [x for x in block.inputs if x in self.store], self.measured_in(block)
        names = sorted(measured.union(block.outputs))
        if not names:
            return
        types = {name: self.store.read(name, 0).dtype for name in stored}
        runner = _session(_part_of(self._model, block, types), names, self._threads)
        for batch, (arrays, count) in enumerate(self._inputs.batches()):
            given = [*arrays, *(self.store.read(name, batch) for name in stored)]
            values = dict(zip(names, runner.run(given), strict=True))
            self._measure(_finite({name: values[name] for name in names if name in measured}))
            yield {name: values[name] for name in block.outputs}
            self._done += count
            self._progress.update(self._done)


def _part_of(
    model: onnx.ModelProto, block: Block, added_inputs: Mapping[str, np.dtype]
) -> onnx.ModelProto:
    part = copy_of(model)
    graph, used = part.graph, {x for step in block.steps for x in (*step.reads, *step.writes)}
    used -= added_inputs.keys()
    for named in (graph.initializer, graph.value_info):
        for index in reversed(range(len(named))):
            if named[index].name not in used:
                del named[index]
    del graph.node[:]
    graph.node.extend(step.node for step in block.steps)
    for name, dtype in added_inputs.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, element, None))
    return part


def not_finite(tensor: str) -> BitsweepError:
    return BitsweepError(
        f"Tensor {tensor!r} holds NaN or infinity during calibration. "
        "Check the model's preprocessing."
    )


def _cover_tables(graph: onnx.GraphProto, histograms: dict[str, Histogram]) -> None:
    """Any row of a table may be read later, though no calibration input read it."""
    constants, tables = GraphIndex(graph), tables_behind(graph)
    for name, histogram in histograms.items():
        for table in map(constants.array, sorted(tables.get(name, ()))):
            histogram.add(table[np.isfinite(table)])


def observe(
    model: onnx.ModelProto, names: Iterable[str], inputs: Inputs, threads: int, unit: str
) -> Iterator[dict[str, np.ndarray]]:
    """The named tensors' values, for one batch at a time."""
    names = sorted(set(names))
    runner = _session(copy_of(model), names, threads)
    progress, done = Progress(len(inputs), unit), 0
    for arrays, count in inputs.batches():
        yield _finite(dict(zip(names, runner.run(arrays), strict=True)))
        done += count
        progress.update(done)


def _session(model: onnx.ModelProto, outputs: Sequence[str], threads: int) -> OnnxRuntime:
    """It changes the model's outputs."""
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return OnnxRuntime(model, threads, spins=False)


def _finite(values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    for name, value in values.items():
        # Minus infinity is how a mask is written.
        if not value.max(initial=0) < np.inf:
            raise not_finite(name)
    return values
