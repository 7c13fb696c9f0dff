"""Pairs drawn images with their boxes, and says what of those cannot be used."""

from collections.abc import Iterable, Sequence

import numpy as np

from bitsweep.data.annotated.annotated_set import AnnotatedSet, Truth
from bitsweep.data.annotated.classes import class_names, class_numbers
from bitsweep.data.annotated.labelling import Labeller, Labelling, stating
from bitsweep.data.images.decoding import image_size
from bitsweep.data.images.image_set import Entry, digest_of, left_out
from bitsweep.results.model import ModelInfo
from bitsweep.support.errors import BitsweepError
from bitsweep.tasks.detection.detector import Detector

UNKNOWN = -1


class BoxLabels:
    """A data set's boxes in a model's class numbers."""

    def __init__(self, data: AnnotatedSet, model: ModelInfo) -> None:
        self._data, self._count = data, len(model.class_names)
        self._numbers = class_numbers(data.categories, model.class_names)

    def of(self, entry: Entry, size: tuple[int, int]) -> Truth:
        """Data without names has the model's own numbers."""
        truth = self._data.boxes(entry, size)
        if self._data.categories:
            numbers = [
                self._numbers.get(category, UNKNOWN) for category in truth.categories.tolist()
            ]
        else:
            numbers = [n if n < (self._count or n + 1) else UNKNOWN for n in truth.categories]
        return truth._replace(categories=np.array(numbers, int))


class BoxLabeller(Labeller):
    no_labels = "no mAP, as the images have no boxes: give COCO's JSON or YOLO's data.yaml"

    def labelled(self, entries: Sequence[Entry]) -> tuple[Sequence[Entry], Sequence[str]]:
        return (entries if self.data.has_boxes(entries) else ()), self.data.stray_boxes(entries)

    def pair(self, entries: Sequence[Entry]) -> Labelling:
        count = Detector(self.model, self.preprocessing).class_count()
        names, note = class_names(self.data, self.model.class_names, count)
        names = names or tuple(f"class {number}" for number in range(count or 0))
        labelling = Labelling(stating(self.model, names), notes=[note] if note else [])
        return _with_boxes(self.data, labelling, entries) if entries else labelling


def _with_boxes(data: AnnotatedSet, labelling: Labelling, entries: Iterable[Entry]) -> Labelling:
    labels, unknown, skewed = BoxLabels(data, labelling.model), [], []
    for entry in entries:
        size = image_size(entry)
        if not data.fits(entry, size):
            skewed.append(entry.name)
            continue
        truth = labels.of(entry, size)
        lost = data.boxes(entry, size).categories[truth.categories == UNKNOWN].tolist()
        unknown += [repr(data.categories.get(category, category)) for category in lost]
        labelling.digests[entry] = digest_of(column.round(2).tobytes() for column in truth[:2])
        labelling.digests[entry] += digest_of([truth.is_crowd.tobytes()])
    if data.categories and not class_numbers(data.categories, labelling.model.class_names):
        raise BitsweepError(
            f"The model knows none of the classes of {data.name}: it has "
            f"{labelling.model.class_names[0]!r} and so on, and the data "
            f"{next(iter(data.categories.values()))!r}. Give its classes the data's names, in "
            "task.classes."
        )
    labelling.notes += left_out(unknown, "boxes are of no class of the model and are left out")
    labelling.notes += left_out(
        skewed, "images are not of the shape that their annotations state and are left out"
    )
    return labelling
