"""What `bitsweep predict` shows for a task that decodes its outputs: labels, boxes and the like."""

import base64
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image

from bitsweep.data.inputs import Inputs
from bitsweep.results.predictions import Prediction
from bitsweep.support.errors import BitsweepError
from bitsweep.support.owned_files import writing_owned
from bitsweep.tasks.decoding import SampleOutputs
from bitsweep.tasks.task import Task


def print_predictions(
    task: Task, inputs: Inputs, samples: Iterable[SampleOutputs], masks: Sequence[Path]
) -> None:
    """`masks` are the files to save the samples' masks in, if that is wanted."""
    for index, (title, sample) in enumerate(zip(inputs.names, samples, strict=True)):
        size = inputs.image_size(index)
        prediction = task.predict(sample.outputs, size, sample.real_tokens)
        if masks and not prediction.mask:
            raise no_masks()
        print(title, *_lines(task, prediction), sep="\n  ")
        if masks and prediction.mask:
            _save_mask(prediction.mask, size, masks[index])
            print(f"  mask: {masks[index]}")


def no_masks() -> BitsweepError:
    return BitsweepError("--masks needs a model whose task is segmentation. This one gives none.")


def _lines(task: Task, prediction: Prediction) -> list[str]:
    if prediction.vector:
        return ["embedding: " + ", ".join(f"{value:.6g}" for value in prediction.vector)]
    lines = [
        label.name if label.share is None else f"{label.share:6.1%}  {label.name}"
        for label in prediction.labels
    ]
    for box in prediction.boxes:
        corners = ", ".join(f"{value:z.0f}" for value in box.corners)
        lines.append(f"{box.score:6.1%}  {box.name}  [{corners}]")
    return lines if lines or prediction.mask else [task.no_prediction]


def mask_files(titles: Sequence[str], folder: Path) -> list[Path]:
    """Named after their images, and numbered if two of those share a name."""
    if folder.is_file():
        raise BitsweepError(f"{folder} is a file. Give --masks a folder.")
    stems = [Path(title).stem for title in titles]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]
    return [folder / f"{stem}.png" for stem in stems]


def _save_mask(encoded: str, size: tuple[int, int] | None, path: Path) -> None:
    with Image.open(io.BytesIO(base64.b64decode(encoded))) as mask, writing_owned(path) as partial:
        mask.resize(size or mask.size, Image.Resampling.NEAREST).save(partial)
