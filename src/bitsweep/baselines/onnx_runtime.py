"""ONNX Runtime's own quantized file, which it runs faster than ours, for its baseline row.

Which of its quantizers suits a model cannot be told from the operators, so each is tried.
"""

import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.registry import IntegerOpsRegistry

from bitsweep.baselines.onnx_runtime_ranges import PERCENTILES, Ranges
from bitsweep.data.inputs import Inputs
from bitsweep.graph.external import load_model, require_small
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.graph.reading import copy_of
from bitsweep.graph.rewrites.recurrent import unroll
from bitsweep.quantize.activations.calibration import observe
from bitsweep.quantize.layers import find_layers
from bitsweep.quantize.sensitivity.noise_sources import expose_scores
from bitsweep.quantize.settings import Precision
from bitsweep.results.quantization import BaselineTrials, Trial
from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import atomically
from bitsweep.support.numerics import relative_error
from bitsweep.support.steplog import last_line, log
from bitsweep.targets.hardware import architecture_of, cpu_flags
from bitsweep.tasks.table import used_outputs

_JUDGED_INPUTS, _FEWEST_RUNS = 16, 2
_VNNI = {"avx512_vnni", "avx_vnni"}
_COLLAPSED_DB, _ACCURATE_DB, _FAITHFUL_DB = 6.0, 20.0, 30.0
_NEARLY_AS_FAST, _HOPELESS = 1.5, 4
_SAME_DB = 1.0
_LARGEST_ERROR = 10.0
"""Of one input. Poor files often err by more than their outputs' size, and must still rank."""


@dataclass(frozen=True)
class _Recipe:
    is_static: bool
    reduce_range: bool
    percentile: float | None = None
    """Without one, the static quantizer calibrates by min-max."""

    def __str__(self) -> str:
        name = "quantize_static" if self.is_static else "quantize_dynamic"
        if self.percentile:
            name += f" at percentile {self.percentile}"
        return f"{name} with reduce_range" if self.reduce_range else name


def quantize_for_onnx_runtime(
    float_path: Path,
    calibration_path: Path,
    precision: Precision,
    out_path: Path,
    threads: int = 1,
    result_path: Path | None = None,
) -> None:
    model, inputs = require_small(load_model(float_path)), Inputs.read(calibration_path)
    with tempfile.TemporaryDirectory() as scratch:
        search = _Search(model, inputs, precision, threads, Path(scratch))
        chosen = search.best().quantizer
        log.info("%s is kept", chosen)
        with atomically(out_path) as partial:
            shutil.copyfile(search.path_of(chosen), partial)
    if result_path:
        settings = {**precision.model_dump(), "threads": threads}
        BaselineTrials(
            settings=settings, chosen=chosen, tried=search.trials, failed=search.failures
        ).write(result_path)


class _Search:
    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Inputs,
        precision: Precision,
        threads: int,
        folder: Path,
    ) -> None:
        self._model, self._inputs, self._precision = model, inputs, precision
        self._threads, self._folder = threads, folder
        self._judged = inputs.only(lambda index: index < _JUDGED_INPUTS)
        self._expected = [outputs for outputs, _ in _outputs(model, self._judged, threads)]
        self._ranges = Ranges(model, inputs, threads)
        self.trials: list[Trial] = []
        self.failures: dict[str, str] = {}

    def path_of(self, quantizer: str) -> Path:
        return self._folder / f"{quantizer}.onnx"

    def best(self) -> Trial:
        attempts = {recipe: self._attempt(recipe) for recipe in _recipes(self._precision)}
        trials = {recipe: trial for recipe, trial in attempts.items() if trial}
        if not trials:
            causes = "; ".join(f"{name}: {cause}" for name, cause in self.failures.items())
            raise BitsweepError(f"ONNX Runtime cannot quantize the model. {causes}")
        kept = best_of(list(trials.values()))
        if static := [recipe for recipe in trials if recipe.is_static]:
            recipe = max(static, key=lambda recipe: trials[recipe].snr_db)
            if _may_be_kept_if_clipped(trials[recipe], kept):
                trials[recipe] = self._best_calibration(recipe, trials[recipe])
        return best_of(list(trials.values()))

    def _best_calibration(self, recipe: _Recipe, min_max: Trial) -> Trial:
        """Clips more while that helps. The files run the same kernels, so only accuracy counts."""
        best = min_max
        for percentile in PERCENTILES:
            if best.snr_db >= _ACCURATE_DB:
                break
            if not (trial := self._attempt(replace(recipe, percentile=percentile))):
                break
            if trial.snr_db > best.snr_db:
                best = trial
            elif best.snr_db >= _COLLAPSED_DB:
                break
        return replace(best, ms=min(best.ms, min_max.ms))

    def _attempt(self, recipe: _Recipe) -> Trial | None:
        name, path = str(recipe), self.path_of(str(recipe))
        try:
            self._quantize(recipe, path)
            trial = self._trial(name, onnx.load(path))
        except (OSError, MemoryError):
            raise
        except Exception as error:  # noqa: BLE001 (its quantizers raise errors of every type)
            self.failures[name] = last_line(error)
            log.info("%s failed", name, exc_info=True)
            return None
        log.info("%s: %.3g ms, %.1f dB", name, trial.ms, trial.snr_db)
        self.trials.append(trial)
        return trial

    def _quantize(self, recipe: _Recipe, path: Path) -> None:
        """Unsigned activations and signed weights: the form that its x86 kernels run fastest."""
        weights = {
            "per_channel": bool(self._precision.weights and self._precision.weights.per_channel),
            "reduce_range": recipe.reduce_range,
            "weight_type": quantization.QuantType.QInt8,
        }
        # Given a path, it would write a scratch file beside it, where other jobs read.
        model = copy_of(self._model)
        if not recipe.is_static:
            operators = self._dynamic_operators
            quantization.quantize_dynamic(model, path, op_types_to_quantize=operators, **weights)
            return
        ranges_path = path.with_name("ranges.json")
        self._ranges.write(recipe.percentile, ranges_path)
        quantization.quantize_static(
            model,
            path,
            calibration_cache_path=ranges_path,
            quant_format=quantization.QuantFormat.QDQ,
            activation_type=quantization.QuantType.QUInt8,
            **weights,
        )

    @cached_property
    def _dynamic_operators(self) -> list[str]:
        # Its dynamic convolution is slower than float, so a transformer's one is better left alone.
        spared = set() if _is_convolutional(self._model, self._inputs, self._threads) else {"Conv"}
        return sorted(IntegerOpsRegistry.keys() - spared)

    def _trial(self, name: str, model: onnx.ModelProto) -> Trial:
        """It ends early for a file that is far too slow to be kept.

        It is timed by one thread's own clock, which the steps that run beside it hardly move.
        """
        sound = [trial.ms for trial in self.trials if trial.snr_db >= _COLLAPSED_DB]
        hopeless_ms = _HOPELESS * min(sound, default=np.inf)
        errors, times_ms = [], []
        runs = _outputs(model, self._judged, threads=1)
        for (got, seconds), want in zip(runs, self._expected, strict=True):
            errors.append(np.clip(relative_error(got, want), 1e-6, _LARGEST_ERROR))
            times_ms.append(1000 * seconds)
            if len(times_ms) >= _FEWEST_RUNS and min(times_ms) > hopeless_ms:
                break
        return Trial(name, min(times_ms), float(-10 * np.log10(np.mean(np.square(errors)))))


def best_of(trials: Sequence[Trial]) -> Trial:
    """The fastest, unless it has collapsed or one that is nearly as fast is more accurate."""
    sound = [trial for trial in trials if trial.snr_db >= _COLLAPSED_DB] or trials
    fastest = min(trial.ms for trial in sound)
    fast = [trial for trial in sound if trial.ms <= _NEARLY_AS_FAST * fastest]
    enough = min(max(trial.snr_db for trial in fast) - _SAME_DB, _FAITHFUL_DB)
    return min((trial for trial in fast if trial.snr_db >= enough), key=lambda trial: trial.ms)


def _recipes(precision: Precision) -> list[_Recipe]:
    """Without VNNI, x86 adds products into 16 bits, which only 7-bit weights cannot saturate."""
    is_narrow = bool(precision.weights and precision.weights.bits == 7)
    saturates = architecture_of() == "x86_64" and not _VNNI & cpu_flags()
    ranges = [True] if is_narrow else [False, True] if saturates else [False]
    return [_Recipe(is_static, reduced) for is_static in (True, False) for reduced in ranges]


def _is_convolutional(model: onnx.ModelProto, inputs: Inputs, threads: int) -> bool:
    """Whether convolutions have most of the multiply-adds."""
    if all(node.op_type != "Conv" for node in model.graph.node):
        return False
    model = unroll(model)
    layers = find_layers(model.graph)
    values = next(observe(model, (layer.name for layer in layers), inputs, threads, "inputs"))
    work = {layer: values[layer.name].size * layer.columns for layer in layers}
    convolving = sum(count for layer, count in work.items() if layer.node.op_type == "Conv")
    return 2 * convolving > sum(work.values())


def _outputs(
    model: onnx.ModelProto, inputs: Inputs, threads: int
) -> Iterator[tuple[list[np.ndarray], float]]:
    """For each batch, with the seconds of CPU time that the calling thread spent on it."""
    model = copy_of(model)
    expose_scores(model.graph, used_outputs(inputs.model))
    batch = inputs.model.fixed_batch or 1
    runner = OnnxRuntime(model.SerializeToString(), threads, batch)
    batches = [arrays for arrays, _ in inputs.batches(batch)]
    runner.run(batches[0])
    for arrays in batches:
        started = time.thread_time()
        outputs = runner.run(arrays)
        yield outputs, time.thread_time() - started


def _may_be_kept_if_clipped(static: Trial, kept: Trial) -> bool:
    """Clipping changes no kernel. It seldom lifts a collapsed file past one that is sound."""
    if kept.snr_db < _COLLAPSED_DB:
        return True
    if static.snr_db < _COLLAPSED_DB:
        return static.ms < kept.ms
    return static.ms <= _NEARLY_AS_FAST * kept.ms
