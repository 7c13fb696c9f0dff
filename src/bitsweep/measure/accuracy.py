"""The reference and accuracy steps: hits are counted, input by input."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

from bitsweep.datasets.inputs import Inputs
from bitsweep.files import read_result, write_result
from bitsweep.measure.differences import Differences
from bitsweep.measure.judging import judge, judge_text
from bitsweep.measure.scores import NO_ANSWER, class_scores, surprise
from bitsweep.runtimes.onnx_runtime import OnnxRuntime
from bitsweep.runtimes.place import Place
from bitsweep.runtimes.runner import Artifact, Runner
from bitsweep.steplog import Progress

_TOP = 5


def predict_reference(float_path: Path, inputs_path: Path, threads: int, result_path: Path) -> None:
    """The float model's answers, which every row's agreement is counted against."""
    inputs, top1 = Inputs.read(inputs_path), None
    if inputs.model.classes:
        runner = _reference_runner(float_path, inputs, threads)
        top1 = _Tally(inputs).of(runner, None, inputs.model.fixed_batch or 1).best[:, 0].tolist()
    write_result(result_path, {"runtime": "onnxruntime"}, {"top1_classes": top1})


def measure_accuracy(
    artifact: Artifact,
    float_path: Path,
    inputs_path: Path,
    reference_path: Path,
    target_path: Path,
    threads: int,
    result_path: Path,
) -> None:
    inputs = Inputs.read(inputs_path)
    settings = {
        "runtime": artifact.runtime,
        "batch": artifact.batch,
        "preprocessing": inputs.preprocessing and inputs.preprocessing.model_dump(),
    }
    if unrun := artifact.not_run_on(place := Place.read(target_path)):
        write_result(result_path, settings, unrun)
        return
    model, answers = inputs.model, np.array(read_result(reference_path)["top1_classes"] or [])
    judgement = judge(inputs, answers)
    kept, notes = set(range(len(inputs))), inputs.notes
    if place.emulated_inputs and place.emulated_inputs < len(inputs):
        kept = {
            index * len(inputs) // place.emulated_inputs for index in range(place.emulated_inputs)
        }
        notes += (f"emulation is slow, so only {len(kept)} of the {len(inputs)} inputs are scored",)
        inputs = inputs.only(kept.__contains__)
    is_enough = model.is_imagenet_classifier and "snr_db" not in judgement.measures
    float_runner = None if is_enough else _reference_runner(float_path, inputs, threads)
    with _keeping_dump(artifact, result_path.parent):
        tally = artifact.use(
            place, threads, lambda runner: _Tally(inputs).of(runner, float_runner, artifact.batch)
        )
    scores = tally.differences.scores(len(inputs)) if float_runner else {"snr_db": None}
    if judgement.has_classes:
        scores |= class_scores(tally.best, answers[sorted(kept)], inputs.labels)
    elif model.classes:
        scores["predictions"] = tally.best.tolist()
    if tally.surprises:
        ours, floats = np.exp(np.mean(tally.surprises, axis=0)).tolist()
        scores |= {"perplexity": ours, "reference_perplexity": floats}
        judgement = judge_text(model, floats)
    described = {
        "dataset": inputs.dataset,
        "inputs_digest": inputs.digest,
        "notes": (*notes, *judgement.notes),
        "images": len(inputs),
        "judged_by": judgement.measures,
        "doubt": judgement.doubt,
    }
    write_result(
        result_path, settings, {"status": "ok", **described, **scores, "scored": inputs.names}
    )


def _keeping_dump(artifact: Artifact, folder: Path) -> AbstractContextManager[None]:
    if artifact.runtime != "inductor":
        return nullcontext()
    from bitsweep.runtimes.pytorch import keeping_scheduler_dump

    return keeping_scheduler_dump(folder)


def _reference_runner(path: Path, inputs: Inputs, threads: int) -> Runner:
    # Optimized, a quantized file runs on integer kernels that can saturate.
    return OnnxRuntime(path, threads, optimize=not inputs.model.is_quantized, spins=False)


class _Tally:
    """Keeps a few numbers for each input, and none of its outputs."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._labels = inputs, inputs.labels
        self._best: list[list[int]] = []
        self._hits = 0
        self.differences = Differences(inputs.model.outputs)
        self.surprises: list[list[float]] = []

    @property
    def best(self) -> np.ndarray:
        return np.array(self._best)

    def of(self, runner: Runner, float_runner: Runner | None, batch: int) -> _Tally:
        progress, done, model = Progress(len(self._inputs), "scored"), 0, self._inputs.model
        for arrays, count in self._inputs.batches(batch):
            outputs = runner.run(arrays)
            if model.classes:
                self._add_answers(outputs[model.answer_output].reshape(batch, -1)[:count])
            if float_runner:
                pairs = list(_counted(outputs, float_runner.run(arrays), batch, count))
                self.differences.add(pairs)
                if model.text == "causal":
                    self.surprises += np.transpose(
                        [surprise(each, arrays[0][:count]) for each in pairs[0]]
                    ).tolist()
            done += count
            progress.update(done, "" if self._labels is None else f"top-1 {self._hits / done:.1%}")
        return self

    def _add_answers(self, scores: np.ndarray) -> None:
        """Scores with a NaN give no answer. A single number is the winning class itself."""
        best = scores.astype(np.int64) if scores.shape[1] == 1 else None
        if best is None:
            best = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :_TOP]
            best[np.isnan(scores).any(axis=1)] = NO_ANSWER
        if self._labels is not None:
            self._hits += int((best[:, 0] == self._labels[len(self._best) :][: len(best)]).sum())
        self._best += best.tolist()


def _counted(
    outputs: list[np.ndarray], expected: list[np.ndarray], batch: int, count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for got, want in zip(outputs, expected, strict=True):
        has_rows = batch > 1 and want.shape[:1] == got.shape[:1] == (batch,)
        yield (got[:count], want[:count]) if has_rows else (got, want)
