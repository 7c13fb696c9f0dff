"""One pass of the float model, for the statistics of its tensors and layers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path

import numpy as np
import onnx

from bitsweep.data.inputs import Inputs
from bitsweep.graph.external import is_large
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.graph.reading import GraphIndex, copy_of
from bitsweep.quantize.activations.moments import Moments, RunningMoments
from bitsweep.quantize.activations.placement import channel_axes, place_tensors
from bitsweep.quantize.activations.store import ActivationStore
from bitsweep.quantize.activations.tensor_statistics import RunningStatistics, TensorStatistics
from bitsweep.quantize.activations.walk import Block, cut, starts_by_size, steps_of, walk
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.parallel import in_parallel
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import Progress

_MOST_BATCHES_AT_ONCE = 4
"""Each holds all the tensors that are measured. Further threads help within the operators."""


@dataclass(frozen=True)
class Calibration:
    """Statistics of the tensors that any precision may round, and moments by `Layer.patch_key`."""

    tensors: dict[str, TensorStatistics] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)

    def divided(self, scales: Mapping[str, np.ndarray], layers: Iterable[Layer]) -> Calibration:
        """As it would be had each of these tensors been divided by a scale for each channel."""
        tensors = {name: self.tensors[name].divided(scale) for name, scale in scales.items()}
        moments = {
            layer.patch_key: self.moments[layer.patch_key].divided(scales[layer.source])
            for layer in layers
            if layer.source in scales and layer.has_patches
        }
        return Calibration(self.tensors | tensors, self.moments | moments)


def calibrate(
    model: onnx.ModelProto,
    layers: Sequence[Layer],
    with_covariance: bool,
    inputs: Inputs,
    threads: int,
    folder: Path | None = None,
) -> Calibration:
    """What passes the memory goes to `folder`."""
    steps, constants = steps_of(model.graph.node, layers), GraphIndex(model.graph).constants
    blocks = cut(steps, starts_by_size(model, steps), constants)
    floats = _MeasuredStream(model, blocks, layers, with_covariance, inputs, threads, folder)
    calibration, covariances = Calibration(), ActivationStore(folder)
    for block in walk(blocks, floats):
        tensors, moments = floats.measured_in(block)
        for name in tensors:
            calibration.tensors[name] = floats.tensors.pop(name).finished()
        for key in moments:
            calibration.moments[key] = floats.moments.pop(key).finished(covariances)
    return calibration


class _MeasuredStream:
    """The float model, as a session for each block, whose tensors are measured in passing."""

    def __init__(
        self,
        model: onnx.ModelProto,
        blocks: Sequence[Block],
        layers: Sequence[Layer],
        with_covariance: bool,
        inputs: Inputs,
        threads: int,
        folder: Path | None,
    ) -> None:
        self._model, self._blocks, self._inputs, self._threads = model, blocks, inputs, threads
        self._progress, self._done = Progress(len(inputs) * len(blocks), "inputs measured"), 0
        self._sources = {layer.source for layer in layers}
        batches = ceil(len(inputs) / inputs.model.batch_near(1))
        axes = channel_axes(place_tensors(model.graph, layers), layers)
        self.tensors = {name: RunningStatistics(axis, batches) for name, axis in axes.items()}
        self.moments = {
            layer.patch_key: RunningMoments(layer, with_covariance, batches)
            for layer in layers
            if layer.has_patches
        }
        self.store = ActivationStore(folder)

    def measured_in(self, block: Block) -> tuple[list[str], list[str]]:
        """The keys of its `tensors` and of its `moments`."""
        made = {name for step in block.steps for name in step.writes}
        if block is self._blocks[0]:
            made.update(value.name for value in self._model.graph.input)
        moments = [key for key, running in self.moments.items() if running.layer.source in made]
        return [name for name in self.tensors if name in made], moments

    def run(self, block: Block) -> Iterator[dict[str, np.ndarray]]:
        tensors, moments = self.measured_in(block)
        if not (names := sorted({*tensors, *block.outputs})):
            return
        # The model's own inputs are decoded again, so one block needs no store at all.
        stored = [name for name in block.inputs if name in self.store]
        types = {name: self.store.read(name, 0).dtype for name in stored}
        at_once = 1 if is_large(self._model) else min(self._threads, _MOST_BATCHES_AT_ONCE)
        runner = _session(_part_of(self._model, block, types), names, self._threads - at_once + 1)

        def measure(batch: _Batch) -> _Measured:
            values = dict(zip(names, runner.run(batch.arrays), strict=True))
            return _Measured(
                {name: self._statistics(name, values[name], batch.index) for name in tensors},
                {key: self._patches(key, values, batch.index) for key in moments},
                {name: values[name] for name in block.outputs},
                batch.count,
            )

        for measured in in_parallel(measure, self._batches(stored), at_once):
            for name, statistics in measured.tensors.items():
                self.tensors[name].add(statistics)
            for key, patches in measured.moments.items():
                self.moments[key].add(*patches)
            yield measured.outputs
            self._done += measured.count
            self._progress.update(self._done)

    def _batches(self, stored: Collection[str]) -> Iterator[_Batch]:
        for index, (arrays, count) in enumerate(self._inputs.batches()):
            yield _Batch(index, [*arrays, *(self.store.read(x, index) for x in stored)], count)

    def _statistics(self, name: str, values: np.ndarray, batch: int) -> TensorStatistics:
        statistics = self.tensors[name].of_batch(values, batch)
        # Minus infinity is how a mask is written, but no layer can multiply one.
        peaks = statistics.peaks if name in self._sources else statistics.peaks[:, 1]
        if not np.isfinite(peaks).all():
            raise not_finite(name)
        return statistics

    def _patches(
        self, key: str, values: Mapping[str, np.ndarray], batch: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        return self.moments[key].of_batch(values[self.moments[key].layer.source], batch)


@dataclass(frozen=True)
class _Batch:
    index: int
    arrays: list[np.ndarray]
    count: int


@dataclass(frozen=True)
class _Measured:
    tensors: dict[str, TensorStatistics]
    moments: dict[str, tuple[np.ndarray, np.ndarray | None]]
    outputs: dict[str, np.ndarray]
    count: int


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
    # One thread has no pool to spin, and a session that may spin packs its weights.
    return OnnxRuntime(model, threads, spins=threads == 1 and not is_large(model))


def _finite(values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    for name, value in values.items():
        # Minus infinity is how a mask is written.
        if not value.max(initial=0) < np.inf:
            raise not_finite(name)
    return values
