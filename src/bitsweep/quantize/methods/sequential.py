"""Rounds layers in their order, each for the inputs that the rounded layers before it give.

The float model and the quantized one are walked side by side. A layer aims at the float layer's
outputs, so it also makes up for the errors of those before it (Zhang et al., 2025, Qronos).
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from threadpoolctl import ThreadpoolController

from bitsweep.data.inputs import Inputs
from bitsweep.graph.node_runner import NodeRunner
from bitsweep.quantize.activations.calibration import not_finite
from bitsweep.quantize.activations.node_stream import NodeStream, layer_blocks
from bitsweep.quantize.activations.walk import walk
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.methods.nearest import Nearest
from bitsweep.quantize.methods.qronos import InputDrift
from bitsweep.quantize.methods.table import METHODS
from bitsweep.quantize.methods.weights import QuantizedWeights, quantize_matrix, row_slices
from bitsweep.quantize.parallel import in_parallel
from bitsweep.quantize.settings import Weights
from bitsweep.support.steplog import Progress

_BATCH = 8
_MOST_PATCHES = 4096
"""Of each batch."""
_TRANSPOSED_PRODUCT = onnx.helper.make_node("Gemm", ["drift", "patches"], ["cross"], transA=1)

_Sums = tuple[np.ndarray, np.ndarray, int]


def round_in_order(
    model: onnx.ModelProto,
    layers: Sequence[Layer],
    settings: Mapping[str, Weights],
    tied: Collection[str],
    inputs: Inputs,
    threads: int,
    folder: Path | None,
) -> tuple[dict[str, QuantizedWeights], dict[str, int]]:
    """For each layer that has `settings`: its weights, and the rank of its source.

    The `tied` layers are also lookup tables, in which a correction for their inputs would be wrong.
    """
    weights: dict[str, QuantizedWeights] = {}
    ranks: dict[str, int] = {}
    fitter = _Fitter(model, weights, settings, inputs, threads, folder)
    progress = Progress(len(settings), "layers quantized")
    for block in walk(layer_blocks(model.graph, layers), fitter.floats, fitter.quantized):
        for layer in block.layers:
            if layer.name in settings:
                weights[layer.name] = fitter.rounded(layer, layer.name in tied)
                ranks[layer.name] = fitter.floats.store.read(layer.source, 0).ndim
                progress.update(len(weights))
    return weights, ranks


class _Fitter:
    """It has no `quantized` stream if no method looks at the inputs."""

    def __init__(
        self,
        model: onnx.ModelProto,
        weights: Mapping[str, QuantizedWeights],
        settings: Mapping[str, Weights],
        inputs: Inputs,
        threads: int,
        folder: Path | None,
    ) -> None:
        self._settings, self._threads, self._runner = settings, threads, NodeRunner(model, 1)
        self._blas = ThreadpoolController()
        self.quantized: NodeStream | None = None
        if any(METHODS[how.rounding].needs_covariance for how in settings.values()):
            batches = [arrays for arrays, _ in inputs.batches(inputs.model.batch_near(_BATCH))]
            self.quantized = NodeStream(model, batches, threads, folder, weights)
        else:
            batches = [next(inputs.batches())[0]]
        self.floats = NodeStream(model, batches, threads, folder, {})
        self._fitted: dict[object, tuple[Nearest, np.ndarray]] = {}

    def rounded(self, layer: Layer, is_tied: bool) -> QuantizedWeights:
        how = self._settings[layer.name]
        method, correction = self._method_for(layer, METHODS[how.rounding])
        matrix, parts = layer.matrix, []
        for outputs in row_slices(layer, how, method):
            aim = matrix[outputs]
            if correction is not None and not is_tied:
                aim = aim + (aim.reshape(len(aim), -1) @ correction).reshape(aim.shape)
            parts.append(quantize_matrix(aim, 0, how, method))
        return QuantizedWeights.joined(parts)

    def _method_for(self, layer: Layer, kind: type[Nearest]) -> tuple[Nearest, np.ndarray | None]:
        """The method, and the correction that the weights take before it rounds them."""
        if not layer.is_plain:
            return Nearest(), None
        if not (self.quantized and kind.needs_covariance):
            return kind(), None
        key = kind, layer.patch_key
        if key not in self._fitted:
            self._fitted.clear()
            drift = self._drift(layer, self.quantized)
            self._fitted[key] = kind(drift, False), drift.correction()
        return self._fitted[key]

    def _drift(self, layer: Layer, quantized: NodeStream) -> InputDrift:
        def sums(batch: tuple[int, tuple[np.ndarray, np.ndarray]]) -> _Sums:
            seed, sources = batch
            exact, patches = (layer.patches(x, _MOST_PATCHES, seed)[0] for x in sources)
            if not np.isfinite(exact).all():
                raise not_finite(layer.source)
            (cross,) = self._runner(_TRANSPOSED_PRODUCT, [exact - patches, patches])
            return patches.T @ patches, cross, len(patches)

        sources = (stream.store.read_all(layer.source) for stream in (self.floats, quantized))
        with self._blas.limit(limits=1):
            batches = in_parallel(sums, enumerate(zip(*sources, strict=True)), self._threads)
            products, cross, samples = next(batches)
            for more_products, more_cross, more_samples in batches:
                products += more_products
                cross += more_cross
                samples += more_samples
        return InputDrift(products, cross, samples)
