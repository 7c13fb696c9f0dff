"""The step that tries a stated task on one input, so that a mistake in it shows at once."""

from pathlib import Path

from bitsweep.data.inputs import Inputs
from bitsweep.measure.reference import float_runner
from bitsweep.results.record import Result
from bitsweep.tasks.classification.task import Classification
from bitsweep.tasks.table import task_of
from bitsweep.tasks.task import counted


def try_task(float_path: Path, inputs_path: Path, result_path: Path) -> None:
    """The float model stands for a row. A score over one input would mean nothing, so none is."""
    inputs = Inputs.read(inputs_path)
    kind = task_of(inputs.model)
    # A classifier's labels were matched when its inputs were drawn.
    if not issubclass(kind, Classification):
        task, batch = kind(inputs), inputs.model.batch_near(1)
        arrays = inputs.batch_of([0] * batch)
        outputs = float_runner(float_path, inputs, threads=1).run(arrays)
        task.add([0], arrays, *counted(outputs, outputs, batch, 1))
    Result(settings={"task": kind.name}).write(result_path)
