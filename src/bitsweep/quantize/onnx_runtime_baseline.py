"""ONNX Runtime's own quantized file, which it runs faster than ours, for its baseline row.

Which of its quantizers suits a model cannot be told from the operators, so each is tried.
"""

import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.registry import IntegerOpsRegistry

from bitsweep.data.inputs import Inputs
from bitsweep.graph.external import load_model, require_small
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.graph.reading import copy_of
from bitsweep.graph.rewrites.recurrent import unroll
from bitsweep.quantize.calibration import observe
from bitsweep.quantize.layers import find_layers
from bitsweep.quantize.noise_sources import expose_scores
from bitsweep.quantize.settings import Precision
from bitsweep.results.quantization import BaselineTrials, Trial
from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import atomically
from bitsweep.support.numerics import relative_error
from bitsweep.support.steplog import Progress, last_line, log
from bitsweep.targets.hardware import architecture_of, cpu_flags

_JUDGED_INPUTS = 8
_VNNI = {"avx512_vnni", "avx_vnni"}
_COLLAPSED_DB, _FAITHFUL_DB = 6.0, 30.0
_NEARLY_AS_FAST = 1.5
_SAME_DB = 1.0


@dataclass(frozen=True)
class _Recipe:
    is_static: bool
    reduce_range: bool

    def __str__(self) -> str:
        name = "quantize_static" if self.is_static else "quantize_dynamic"
        return name + " with reduce_range" * self.reduce_range


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, inputs: Inputs) -> None:
        self._names = [tensor.name for tensor in inputs.model.inputs]
        self._batches = inputs.batches()
        self._progress, self._done = Progress(len(inputs), "inputs measured"), 0

    def get_next(self) -> dict[str, np.ndarray] | None:
        if (batch := next(self._batches, None)) is None:
            return None
        self._done += batch[1]
        self._progress.update(self._done)
        return dict(zip(self._names, batch[0], strict=True))


def quantize_for_onnx_runtime(
    float_path: Path,
    calibration_path: Path,
    precision: Precision,
    out_path: Path,
    threads: int = 1,
    result_path: Path | None = None,
) -> None:
    model, inputs = require_small(load_model(float_path)), Inputs.read(calibration_path)
    judging = inputs.only(lambda index: index < _JUDGED_INPUTS)
    expected = [outputs for outputs, _ in _outputs(model, judging, threads)]
    trials, failures = [], {}
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in _recipes(precision):
            path = Path(scratch, f"{recipe}.onnx")
            try:
                _quantize(model, inputs, precision, recipe, threads, path)
                trials.append(_trial(str(recipe), onnx.load(path), judging, expected, threads))
                log.info("%s: %.3g ms, %.1f dB", *asdict(trials[-1]).values())
            except (OSError, MemoryError):
                raise
            except Exception as error:  # noqa: BLE001
                failures[str(recipe)] = last_line(error)
                log.info("%s failed", recipe, exc_info=True)
        if not trials:
            causes = "; ".join(f"{name}: {cause}" for name, cause in failures.items())
            raise BitsweepError(f"ONNX Runtime cannot quantize the model. {causes}")
        chosen = best_of(trials).quantizer
        log.info("%s is kept", chosen)
        with atomically(out_path) as partial:
            shutil.copyfile(Path(scratch, f"{chosen}.onnx"), partial)
    if result_path:
        settings = {**precision.model_dump(), "threads": threads}
        BaselineTrials(settings=settings, chosen=chosen, tried=trials, failed=failures).write(
            result_path
        )


def best_of(trials: Sequence[Trial]) -> Trial:
    """The fastest, unless it has collapsed or one that is nearly as fast is more accurate."""
    sound = [each for each in trials if each.snr_db >= _COLLAPSED_DB] or trials
    fastest = min(each.ms for each in sound)
    fast = [each for each in sound if each.ms <= _NEARLY_AS_FAST * fastest]
    enough = min(max(each.snr_db for each in fast) - _SAME_DB, _FAITHFUL_DB)
    return min((each for each in fast if each.snr_db >= enough), key=lambda each: each.ms)


def _recipes(precision: Precision) -> list[_Recipe]:
    """Without VNNI, x86 adds products into 16 bits, which only 7-bit weights cannot saturate."""
    is_narrow = bool(precision.weights and precision.weights.bits == 7)
    saturates = architecture_of() == "x86_64" and not _VNNI & cpu_flags()
    ranges = [True] if is_narrow else [False, True] if saturates else [False]
    return [_Recipe(is_static, each) for is_static in (True, False) for each in ranges]


def _quantize(
    model: onnx.ModelProto,
    inputs: Inputs,
    precision: Precision,
    recipe: _Recipe,
    threads: int,
    path: Path,
) -> None:
    """Unsigned activations and signed weights: the form that its x86 kernels are fastest with."""
    weights = {
        "per_channel": bool(precision.weights and precision.weights.per_channel),
        "reduce_range": recipe.reduce_range,
        "weight_type": quantization.QuantType.QInt8,
    }
    # Given a path, it would write a scratch file beside it, where other jobs read.
    if recipe.is_static:
        quantization.quantize_static(
            copy_of(model),
            path,
            _Reader(inputs),
            quant_format=quantization.QuantFormat.QDQ,
            activation_type=quantization.QuantType.QUInt8,
            **weights,
        )
        return
    # Its dynamic convolution is slower than float, so a transformer's one is better left alone.
    spared = set() if _is_convolutional(model, inputs, threads) else {"Conv"}
    operators = sorted(IntegerOpsRegistry.keys() - spared)
    quantization.quantize_dynamic(copy_of(model), path, op_types_to_quantize=operators, **weights)


def _is_convolutional(model: onnx.ModelProto, inputs: Inputs, threads: int) -> bool:
    """Whether convolutions have most of the multiply-adds."""
    if all(node.op_type != "Conv" for node in model.graph.node):
        return False
    model = unroll(model)
    layers = find_layers(model.graph)
    values = next(observe(model, (layer.name for layer in layers), inputs, threads, "inputs"))
    work = {layer: values[layer.name].size * layer.rows[0].size for layer in layers}
    convolving = sum(count for layer, count in work.items() if layer.node.op_type == "Conv")
    return 2 * convolving > sum(work.values())


def _outputs(
    model: onnx.ModelProto, inputs: Inputs, threads: int
) -> Iterator[tuple[list[np.ndarray], float]]:
    """For each batch, with the seconds that it took."""
    expose_scores((model := copy_of(model)).graph)
    batch = inputs.model.fixed_batch or 1
    runner = OnnxRuntime(model.SerializeToString(), threads, batch)
    batches = [arrays for arrays, _ in inputs.batches(batch)]
    runner.run(batches[0])
    for arrays in batches:
        started = time.perf_counter()
        outputs = runner.run(arrays)
        yield outputs, time.perf_counter() - started


def _trial(
    name: str,
    model: onnx.ModelProto,
    inputs: Inputs,
    expected: Sequence[list[np.ndarray]],
    threads: int,
) -> Trial:
    errors, times = [], []
    for (got, seconds), want in zip(_outputs(model, inputs, threads), expected, strict=True):
        errors.append(np.clip(relative_error(got, want), 1e-6, 1))
        times.append(seconds)
    return Trial(name, 1000 * min(times), float(-10 * np.log10(np.mean(np.square(errors)))))
