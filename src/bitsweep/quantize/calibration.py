"""Running statistics of a model's tensors, whose size does not depend on the number of inputs."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import onnx

from bitsweep.data.inputs import Inputs
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.graph.reading import GraphIndex, copy_of
from bitsweep.quantize.embeddings import tables_behind
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.ranges import Histogram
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

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self._total).all())

    def mean(self) -> np.ndarray:
        """[group][tap and input]"""
        return self._layer.patches(self._total / self._inputs).mean(axis=1)

    def covariance(self, centred: bool) -> np.ndarray:
        """[group][tap and input][tap and input], about the mean or about zero."""
        if self._waiting:
            self._multiply()
        shift = self._sum / self.samples
        result = self._products / self.samples - shift[:, :, None] * shift[:, None]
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
    gains: Mapping[str, np.ndarray] = MappingProxyType({}),
) -> Calibration:
    """A tensor that has a gain is divided by it."""
    histograms = {name: Histogram() for name in tensors}
    moments = {layer.name: Moments(layer, with_covariance) for layer in layers if layer.has_patches}
    names = [*tensors, *(layer.source for layer in layers)]
    for values in observe(model, names, inputs, threads, "inputs measured"):
        for name in values.keys() & gains.keys():
            values[name] = values[name] / gains[name]
        for name, histogram in histograms.items():
            histogram.add(values[name])
        for layer in layers:
            if layer.has_patches:
                moments[layer.name].add(values[layer.source])
    masks = {name for name, histogram in histograms.items() if histogram.low == -np.inf}
    for layer in layers:
        if layer.source in masks or (layer.has_patches and not moments[layer.name].is_finite):
            raise not_finite(layer.source)
    _cover_tables(model.graph, histograms)
    return Calibration(histograms, moments, masks)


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
    names, exposed = sorted(set(names)), copy_of(model)
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    runner = OnnxRuntime(exposed.SerializeToString(), threads, spins=False)
    progress, done = Progress(len(inputs), unit), 0
    for arrays, count in inputs.batches():
        values = dict(zip(names, runner.run(arrays), strict=True))
        for name, value in values.items():
            # Minus infinity is how a mask is written.
            if not value.max(initial=0) < np.inf:
                raise not_finite(name)
        yield values
        done += count
        progress.update(done)
