"""The reference and accuracy steps: a row runs on every input, and its model's task scores it."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from bitsweep.data.inputs import Inputs
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.measure.examples import MOST_EXAMPLES, examples_of
from bitsweep.results.accuracy import Accuracy, Reference
from bitsweep.results.target import ProbedTarget
from bitsweep.runtimes.runner import Artifact, Runner
from bitsweep.support.steplog import Progress
from bitsweep.tasks.classification import Classification, best_classes
from bitsweep.tasks.table import task_of
from bitsweep.tasks.task import counted


def predict_reference(float_path: Path, inputs_path: Path, threads: int, result_path: Path) -> None:
    """The float model's answers, which every row's agreement is counted against."""
    inputs = Inputs.read(inputs_path)
    answers: list[int] | None = None
    if issubclass(task_of(inputs.model), Classification):
        runner, answers = _reference_runner(float_path, inputs, threads), []
        progress = Progress(len(inputs), "scored")
        for arrays, count in inputs.batches():
            answers += [best[0] for best in best_classes(inputs.model, runner.run(arrays), count)]
            progress.update(len(answers))
    Reference(settings={"runtime": "onnxruntime"}, top1_classes=answers).write(result_path)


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
        task = task_of(inputs.model)(inputs, Reference.read(reference_path).top1_classes or ())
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
        task.score(result)
        if different := task.most_different()[:MOST_EXAMPLES]:
            floats = floats or _reference_runner(float_path, inputs, threads)
            result.examples = examples_of(task, different, runner, floats, batch)
        return result

    with _keeping_dump(artifact, result_path.parent):
        result = artifact.use(probed, threads, score)
    result.write(result_path)


def _keeping_dump(artifact: Artifact, folder: Path) -> AbstractContextManager[None]:
    if artifact.runtime != "inductor":
        return nullcontext()
    from bitsweep.runtimes.torch_runner import keeping_scheduler_dump

    return keeping_scheduler_dump(folder)


def _reference_runner(path: Path, inputs: Inputs, threads: int) -> Runner:
    # Optimized, a quantized file runs on integer kernels that can saturate.
    return OnnxRuntime(path, threads, optimize=not inputs.model.is_quantized, spins=False)
