"""How near the loss that is estimated without labels comes to the loss that labels measure.

    python benchmarks/estimate.py models=[resnet18] precisions=[int8,w4a8] dataset.path=FOLDER

Each library is scored twice on the same inputs: with their labels, and with those hidden. It exits
with 1 if the two differ by more than a point for a row near the limit.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import common

from bitsweep.measure.accuracy import measure_accuracy
from bitsweep.measure.artifact import Artifact
from bitsweep.results.accuracy import Accuracy
from bitsweep.results.inputs import DrawnInputs
from bitsweep.sweep.config.resolve import resolve_sweep
from bitsweep.sweep.rows import Row
from bitsweep.sweep.workflow import paths
from bitsweep.targets.hardware import physical_cores

_NEAR, _TOLERANCE = 2.0, 1.0
"""In points. A row is near the limit if its measured or its estimated loss is under the first."""


def without_labels(row: Row) -> Accuracy:
    steps = paths.EXPORT, paths.EVALUATION, paths.REFERENCE, paths.PROBE
    model, labelled, reference, target = (Path(row.path(step.output)) for step in steps)
    drawn = DrawnInputs.read(labelled)
    samples = drawn.inputs.samples
    if samples.kind == "image":
        samples.items = tuple((path, None, *rest) for path, _, *rest in samples.items)
    drawn.inputs = drawn.inputs.model_copy(update={"row_labels": (), "annotations": ""})
    with tempfile.TemporaryDirectory() as folder:
        inputs, result = Path(folder, "inputs.json"), Path(folder, "accuracy.json")
        drawn.write(inputs)
        artifact = Artifact(row.runner, Path(row.artifact_file()), row.batch)
        measure_accuracy(artifact, model, inputs, reference, target, physical_cores(), result)
        return Accuracy.read(result)


def change(scores: Accuracy) -> str:
    low, high = scores.score_change_low, scores.score_change_high
    return f"{scores.score_change:+z.2f} ({low:+z.2f} to {high:+z.2f})"


def main() -> None:
    overrides = [*sys.argv[1:], "baselines=[]"]
    rows = [row for row in resolve_sweep(overrides).rows() if not row.unsupported]
    common.build(overrides, (row.path(paths.ACCURACY.output) for row in rows))
    common.print_row("model", "precision", "metric", "measured", "estimated", "difference")
    common.print_row(*["---"] * 6)
    misses = 0
    for row in rows:
        measured, estimated = (
            Accuracy.read(Path(row.path(paths.ACCURACY.output))),
            without_labels(row),
        )
        if estimated.metric != f"estimated_{measured.metric}":
            raise SystemExit(
                f"{row.model} needs data with labels, and a task that has an estimate."
            )
        losses = [-(scores.score_change or 0) for scores in (measured, estimated)]
        difference = abs(losses[0] - losses[1])
        common.print_row(
            row.model,
            row.precision,
            measured.metric,
            change(measured),
            change(estimated),
            difference,
        )
        misses += min(losses) < _NEAR and difference > _TOLERANCE
    sys.exit(misses > 0)


if __name__ == "__main__":
    main()
