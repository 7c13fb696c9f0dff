"""The preprocess step: decides which inputs calibrate, score and check a model, and how."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitsweep.data.annotated.draw import DETECTION, SEGMENTATION
from bitsweep.data.annotated.labelling import Labeller
from bitsweep.data.inputs import Inputs
from bitsweep.data.kinds.kind import DrawRequest
from bitsweep.data.kinds.table import kind_of_data, kind_to_draw
from bitsweep.data.sentences.tokenizer import shipped_tokenizer
from bitsweep.data.settings import Split
from bitsweep.data.stated import with_task
from bitsweep.results.inputs import DrawnInputs
from bitsweep.results.model import Export, ModelInfo
from bitsweep.results.task import StatedTask
from bitsweep.support.steplog import terminal
from bitsweep.tasks.detection.labels import BoxLabeller
from bitsweep.tasks.segmentation.labels import MaskLabeller

_LABELLERS: dict[str, type[Labeller]] = {DETECTION: BoxLabeller, SEGMENTATION: MaskLabeller}
"""They are not reached through `TASKS`, as an edit to a metric would then export all again."""


def preprocess(
    info_path: Path,
    split: Split,
    overrides: Mapping[str, Any],
    inputs_path: Path,
    task: StatedTask | None = None,
) -> None:
    """`overrides` replace parts of the model's own preprocessing, and `task` of its task."""
    exported = Export.read(info_path)
    inputs = draw_inputs(split, overrides, exported.model, exported.tokenizer, task)
    if split.name == "evaluation":
        terminal.info("%s", "; ".join([f"{len(inputs)} from {inputs.dataset}", *inputs.notes]))
    settings = {**split.model_dump(), "preprocessing": overrides}
    drawn = DrawnInputs(settings=settings, count=len(inputs), inputs=inputs)
    if split.name == "check":
        inputs.model, drawn.tokenizer = shipped_tokenizer(inputs.model, exported.tokenizer)
    drawn.write(inputs_path)


def draw_inputs(
    split: Split,
    overrides: Mapping[str, Any],
    model: ModelInfo,
    tokenizer: str | None = None,
    task: StatedTask | None = None,
) -> Inputs:
    """The split `check` needs no `model.outputs`, so export can draw it, without the `task`."""
    model, data_kind = with_task(model, task), kind_of_data(split.path)
    if split.name == "calibration" and not data_kind.has_fixed_sizes:
        model = model.at_optimal_shapes()
    labeller = _LABELLERS.get(model.task.name) if model.task else None
    request = DrawRequest(model, split, data_kind.form, overrides, tokenizer, task, labeller)
    with split.decoding():
        inputs = Inputs.of(kind_to_draw(request).draw(request))
    if model.has_random_weights:
        inputs.notes += ("seeded random weights",)
    return inputs
