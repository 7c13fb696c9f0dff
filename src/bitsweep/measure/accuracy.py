"""The reference and accuracy steps: a row runs on every input, and its model's task scores it."""

from pathlib import Path

import numpy as np
import onnx

from bitsweep.baselines.table import keeping_dump
from bitsweep.data.inputs import Inputs
from bitsweep.graph.external import load_model
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.examples import MOST_EXAMPLES, examples_of
from bitsweep.quantize.sensitivity.noise_sources import expose_scores
from bitsweep.results.accuracy import Accuracy, Reference
from bitsweep.results.target import ProbedTarget
from bitsweep.runtimes.runner import Runner
from bitsweep.support.steplog import Progress
from bitsweep.tasks.classification.task import Classification, best_classes, class_scores
from bitsweep.tasks.expected_drop import Leaders
from bitsweep.tasks.table import task_of
from bitsweep.tasks.task import Task, counted


def predict_reference(float_path: Path, inputs_path: Path, threads: int, result_path: Path) -> None:
    """The float model's answers and its confidence in them, which every row is held against."""
    inputs = Inputs.read(inputs_path)
    model, result = inputs.model, Reference(settings={"runtime": "onnxruntime"}, top1_classes=None)
    if issubclass(task_of(model), Classification):
        runner, result.top1_classes = _reference_runner(float_path, inputs, threads), []
        # A model that gives only the winner is opened again, for the scores behind it.
        scorer = (
            None
            if model.outputs[model.answer_output].scores
            else _scorer(float_path, inputs, threads)
        )
        progress = Progress(len(inputs), "scored")
        for arrays, count in inputs.batches():
            outputs = runner.run(arrays)
            result.top1_classes += [best[0] for best in best_classes(model, outputs, count)]
            behind = scorer.run(arrays) if scorer else [outputs[model.answer_output]]
            if (scores := class_scores(model, behind, count)) is not None:
                leaders = Leaders.of(scores)
                result.leading_classes += leaders.classes.tolist()
                result.leading_chances += leaders.chances.tolist()
            progress.update(len(result.top1_classes))
    result.write(result_path)


def _scorer(path: Path, inputs: Inputs, threads: int) -> Runner:
    model = load_model(path)
    expose_scores(model.graph, [inputs.model.answer_output])
    return _reference_runner(model, inputs, threads)


def _task(inputs: Inputs, reference: Reference) -> Task:
    kind, answers = task_of(inputs.model), reference.top1_classes or ()
    if issubclass(kind, Classification) and reference.leading_classes:
        leaders = Leaders(np.array(reference.leading_classes), np.array(reference.leading_chances))
        return kind(inputs, answers, leaders)
    return kind(inputs, answers)


def measure_accuracy(
    artifact: Artifact,
    float_path: Path,
    inputs_path: Path,
    reference_path: Path,
    target_path: Path,
    threads: int,
    result_path: Path,
) -> None:
    inputs, probed = Inputs.read(inputs_path), ProbedTarget.read(target_path)
    how = inputs.preprocessing and inputs.preprocessing.model_dump()
    settings = {"runtime": artifact.runtime, "batch": artifact.batch, "preprocessing": how}
    if unrun := artifact.not_run_on(probed):
        return Accuracy(settings=settings, **unrun).write(result_path)
    count, notes = min(probed.emulated_inputs or len(inputs), len(inputs)), inputs.notes
    if count < len(inputs):
        notes += (f"emulation is slow, so only {count} of the {len(inputs)} inputs are scored",)
    indices = [index * len(inputs) // count for index in range(count)]
    scored = inputs.only(set(indices).__contains__)

    def score(runner: Runner) -> Accuracy:
        task = _task(inputs, Reference.read(reference_path))
        floats = (
            _reference_runner(float_path, inputs, threads) if task.needs_float_outputs else None
        )
        progress, done, batch = Progress(count, "scored"), 0, artifact.batch
        for arrays, rows in scored.batches(batch):
            got, expected = runner.run(arrays), floats.run(arrays) if floats else []
            task.add(indices[done : done + rows], arrays, *counted(got, expected, batch, rows))
            progress.update(done := done + rows, task.progress())
        result = Accuracy(settings=settings, dataset=inputs.dataset, images=count, notes=notes)
        result.inputs_digest, result.scored, result.snr_db = scored.digest, scored.names, None
        result.lacks_task = inputs.model.task is None
        task.score(result)
        if different := task.most_different()[:MOST_EXAMPLES]:
            floats = floats or _reference_runner(float_path, inputs, threads)
            result.examples = examples_of(task, different, runner, floats, batch)
        return result

    with keeping_dump(artifact.runtime, result_path.parent):
        result = artifact.use(probed, threads, score)
    result.write(result_path)


def _reference_runner(model: Path | onnx.ModelProto, inputs: Inputs, threads: int) -> Runner:
    # Optimized, a quantized file runs on integer kernels that can saturate.
    return OnnxRuntime(model, threads, optimize=not inputs.model.is_quantized, spins=False)
