"""The ranges that ONNX Runtime's min-max and percentile calibrators define, for its quantizer.

Its own calibrators run the model unoptimized, and again for each file. Their histograms take ten
times as long as the model.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from math import ceil
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData, save_tensors_data
from onnxruntime.quantization.registry import QDQRegistry, QLinearOpsRegistry

from bitsweep.data.inputs import Inputs
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.graph.reading import copy_of
from bitsweep.support.steplog import Progress

PERCENTILES = 99.999, 99.99, 99.9
_SAMPLED_VALUES = 2**21
"""Of each tensor, over all inputs. Twenty of them lie beyond the highest percentile."""
_Range = tuple[np.ndarray, np.ndarray]


class Ranges:
    """Of the float tensors that the static quantizer can round. Each kind is measured once."""

    def __init__(self, model: onnx.ModelProto, inputs: Inputs, threads: int) -> None:
        self._model, self._inputs, self._threads = model, inputs, threads

    def at(self, percentile: float | None) -> dict[str, _Range]:
        """The extremes, cut at that percentile of the magnitudes if there is one."""
        if percentile is None:
            return self._extremes
        limits = {name: found[percentile] for name, found in self._percentiles.items()}
        return {
            name: (np.maximum(low, -limits[name]), np.minimum(high, limits[name]))
            for name, (low, high) in self._extremes.items()
        }

    def write(self, percentile: float | None, path: Path) -> None:
        """As the calibration cache of `quantize_static`."""
        ranges = {name: tuple(map(np.asarray, ends)) for name, ends in self.at(percentile).items()}
        save_tensors_data(TensorsData(CalibrationMethod.MinMax, ranges), path)

    @cached_property
    def _extremes(self) -> dict[str, _Range]:
        lows, highs = defaultdict(list), defaultdict(list)
        for name, values in self._activations():
            lows[name].append(np.fmin.reduce(values))
            highs[name].append(np.fmax.reduce(values))
        return {name: (np.nanmin(lows[name]), np.nanmax(highs[name])) for name in lows}

    @cached_property
    def _percentiles(self) -> dict[str, dict[float, np.ndarray]]:
        batches = ceil(len(self._inputs) / self._inputs.model.batch_near(1))
        tails: dict[str, np.ndarray] = {}
        rng, counts = np.random.default_rng(0), Counter[str]()
        kept = ceil(2 * _SAMPLED_VALUES * (1 - min(PERCENTILES) / 100))
        for name, values in self._activations():
            # An odd step does not fall on the same channel or column each time.
            step = ceil(len(values) * batches / _SAMPLED_VALUES) | 1
            sample = np.abs(values[rng.integers(step) :: step])
            counts[name] += len(sample)
            tail = tails.get(name, sample[:0])
            floor = tail[0] if len(tail) == kept else 0
            tails[name] = np.sort(np.concatenate([tail, sample[sample > floor]]))[-kept:]
        return {
            name: {share: _percentile(tail, counts[name], share) for share in PERCENTILES}
            for name, tail in tails.items()
        }

    def _activations(self) -> Iterator[tuple[str, np.ndarray]]:
        """Flat, batch after batch. An empty tensor counts as a zero."""
        runner, names = self._session
        given = [tensor.name for tensor in self._inputs.model.inputs]
        progress, done = Progress(len(self._inputs), "inputs measured"), 0
        for arrays, count in self._inputs.batches():
            for name, array in zip(given + names, arrays + runner.run(arrays), strict=True):
                if isinstance(array, np.ndarray) and array.dtype in (np.float32, np.float16):
                    yield name, array.ravel() if array.size else np.zeros(1, array.dtype)
            done += count
            progress.update(done)

    @cached_property
    def _session(self) -> tuple[OnnxRuntime, list[str]]:
        model, operators = copy_of(self._model), QDQRegistry.keys() | QLinearOpsRegistry.keys()
        nodes = model.graph.node
        computed = {name for node in nodes for name in node.output if name}
        rounded = (node for node in nodes if node.op_type in operators)
        names = sorted(
            computed & {name for node in rounded for name in (*node.input, *node.output)}
        )
        exposed = [value.name for value in model.graph.output]
        further = [name for name in names if name not in exposed]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, further))
        return OnnxRuntime(model, self._threads, spins=False), exposed + further


def _percentile(tail: np.ndarray, count: int, share: float) -> np.ndarray:
    """Of `count` magnitudes, whose largest are the sorted `tail`. It holds no zeros."""
    beyond = int(count * (1 - share / 100))
    return np.asarray(tail[-1 - beyond] if beyond < len(tail) else 0, tail.dtype)
