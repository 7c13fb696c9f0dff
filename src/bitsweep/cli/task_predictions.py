"""What `bitsweep predict` shows for a task that decodes its outputs: boxes, labels and masks."""

import base64
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image

from bitsweep.data.images.decoding import image_size
from bitsweep.data.images.image_set import Entry
from bitsweep.data.inputs import Inputs
from bitsweep.results.library import LibraryInfo
from bitsweep.results.predictions import Prediction
from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import atomically
from bitsweep.tasks.classification import Classification
from bitsweep.tasks.table import task_of
from bitsweep.tasks.task import Arrays, Task


def decoding_task(info: LibraryInfo) -> Task | None:
    """None for a classifier, whose classes need no decoding, and for plain values."""
    kind = task_of(info.model)
    if issubclass(kind, Classification) or kind.predict is Task.predict:
        return None
    return kind(Inputs(model=info.model, dataset="", preprocessing=info.preprocessing))


def print_predictions(
    task: Task,
    titles: Sequence[str],
    images: Sequence[Entry],
    samples: Iterable[Arrays],
    masks: Path | None,
) -> None:
    """`images` are the samples' own, if they have any. Masks are saved in the folder `masks`."""
    files = _mask_files(titles, masks) if masks else []
    for index, (title, outputs) in enumerate(zip(titles, samples, strict=True)):
        size = image_size(images[index]) if images else None
        prediction = task.predict(outputs, size)
        if masks and not prediction.mask:
            raise no_masks()
        print(title, *_lines(prediction), sep="\n  ")
        if masks and prediction.mask:
            _save_mask(prediction.mask, size, files[index])
            print(f"  mask: {files[index]}")


def no_masks() -> BitsweepError:
    return BitsweepError("--masks needs a model whose task is segmentation. This one gives none.")


def _lines(prediction: Prediction) -> list[str]:
    lines = [
        label.name if label.share is None else f"{label.share:6.1%}  {label.name}"
        for label in prediction.labels
    ]
    for box in prediction.boxes:
        corners = ", ".join(f"{value:z.0f}" for value in box.corners)
        lines.append(f"{box.score:6.1%}  {box.name}  [{corners}]")
    return lines or ["nothing found"] * (not prediction.mask)


def _mask_files(titles: Sequence[str], folder: Path) -> list[Path]:
    """Named after their images, and numbered if two of those share a name."""
    stems = [Path(title).stem for title in titles]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]
    files = [folder / f"{stem}.png" for stem in stems]
    if both := {file.resolve() for file in files} & {Path(each).resolve() for each in titles}:
        raise BitsweepError(f"A mask would replace {min(both)}. Give --masks another folder.")
    return files


def _save_mask(encoded: str, size: tuple[int, int] | None, path: Path) -> None:
    with Image.open(io.BytesIO(base64.b64decode(encoded))) as mask, atomically(path) as partial:
        mask.resize(size or mask.size, Image.Resampling.NEAREST).save(partial)
