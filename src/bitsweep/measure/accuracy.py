"""The accuracy step: a row runs on every input, and its model's task scores it."""

from pathlib import Path

import numpy as np

from bitsweep.baselines.table import REFERENCE, keeping_dump
from bitsweep.data.inputs import Inputs
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.examples import MOST_EXAMPLES, Outputs, examples_of
from bitsweep.measure.reference import FloatOutputs, prepared
from bitsweep.results.accuracy import Accuracy, Reference
from bitsweep.results.target import ProbedTarget
from bitsweep.support.steplog import Progress
from bitsweep.tasks.classification.task import Classification
from bitsweep.tasks.expected_drop import Leaders
from bitsweep.tasks.table import task_of
from bitsweep.tasks.task import Task, counted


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
    batch = artifact.batch
    preprocessing = inputs.preprocessing and inputs.preprocessing.model_dump()
    settings = {"runtime": artifact.runtime, "batch": batch, "preprocessing": preprocessing}
    if unrun := artifact.not_run_on(probed):
        return Accuracy(settings=settings, **unrun).write(result_path)
    reference = Reference.read(reference_path)
    inputs = prepared(inputs, reference, reference_path)
    floats = FloatOutputs(float_path, inputs, threads, reference, reference_path)
    count, notes = min(probed.emulated_inputs or len(inputs), len(inputs)), inputs.notes
    if count < len(inputs):
        notes += (f"emulation is slow, so only {count} of the {len(inputs)} inputs are scored",)
    indices = [index * len(inputs) // count for index in range(count)]
    scored = inputs.only(set(indices).__contains__)
    is_float_model = (
        artifact == Artifact(REFERENCE, float_path, batch) and not inputs.model.is_quantized
    )

    def score(outputs_of: Outputs) -> Accuracy:
        task, progress, done = _task(inputs, reference), Progress(count, "scored"), 0
        for arrays, rows in scored.batches(batch):
            counting = indices[done : done + rows]
            filled = counting + counting[-1:] * (batch - rows)
            got, expected = outputs_of(filled, arrays), []
            if task.needs_float_outputs:
                expected = got if is_float_model else floats.of(filled, arrays)
            task.add(counting, arrays, *counted(got, expected, batch, rows))
            done += rows
            progress.update(done, task.progress())
        result = Accuracy(settings=settings, dataset=inputs.dataset, images=count, notes=notes)
        result.inputs_digest, result.scored, result.snr_db = scored.digest, scored.names, None
        result.lacks_task = inputs.model.task is None
        task.score(result)
        different = task.most_different()[:MOST_EXAMPLES]
        result.examples = examples_of(task, different, outputs_of, floats.of, batch)
        return result

    if is_float_model:
        return score(floats.of).write(result_path)
    with keeping_dump(artifact.runtime, result_path.parent):
        result = artifact.use(
            probed, threads, lambda runner: score(lambda _, arrays: runner.run(arrays))
        )
    result.write(result_path)
