"""Pairs drawn images with their boxes or masks, and says what of those cannot be used."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from bitsweep.data.annotated.annotated_set import AnnotatedSet, Truth, is_alike
from bitsweep.data.annotated.classes import class_names, class_numbers
from bitsweep.data.annotated.masks import WHITE, read_mask
from bitsweep.data.images.decoding import image_size
from bitsweep.data.images.image_set import Entry, digest_of, left_out
from bitsweep.models.detector import Detector
from bitsweep.models.segmenter import NO_CLASS, Segmenter
from bitsweep.results.model import ModelInfo
from bitsweep.support.errors import BitsweepError

UNKNOWN = -1


@dataclass
class Labelling:
    """`model` holds what the data showed of it. `digests` are of the usable images' labels."""

    model: ModelInfo
    digests: dict[Entry, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class BoxLabels:
    """A data set's boxes in a model's class numbers."""

    def __init__(self, data: AnnotatedSet, model: ModelInfo) -> None:
        self._data, self._count = data, len(model.class_names)
        self._numbers = class_numbers(data.categories, model.class_names)

    def of(self, entry: Entry, size: tuple[int, int]) -> Truth:
        """Data without names has the model's own numbers."""
        truth = self._data.boxes(entry, size)
        if self._data.categories:
            numbers = [self._numbers.get(each, UNKNOWN) for each in truth.categories.tolist()]
        else:
            numbers = [n if n < (self._count or n + 1) else UNKNOWN for n in truth.categories]
        return truth._replace(categories=np.array(numbers, int))


def mask_labels(data: AnnotatedSet, entry: Entry, segmenter: Segmenter) -> np.ndarray:
    """With NO_CLASS where it is ignored, or has a class that the model does not."""
    mask = _mask(data, entry, segmenter)
    return np.where(_counts(mask, segmenter), mask - segmenter.options.first_class, NO_CLASS)


def with_names(data: AnnotatedSet, detector: Detector) -> Labelling:
    model, count = detector.model, detector.class_count()
    names, note = class_names(data.categories, model.class_names, count)
    names = names or tuple(f"class {number}" for number in range(count or 0))
    return Labelling(_stating(model, classes=names), notes=[note] if note else [])


def with_boxes(data: AnnotatedSet, detector: Detector, entries: Iterable[Entry]) -> Labelling:
    labelling = with_names(data, detector)
    labels, unknown, skewed = BoxLabels(data, labelling.model), [], []
    for entry in entries:
        size = image_size(entry)
        if not is_alike(size, data.annotated_size(entry) or size):
            skewed.append(entry.name)
            continue
        truth = labels.of(entry, size)
        lost = data.boxes(entry, size).categories[truth.categories == UNKNOWN].tolist()
        unknown += [repr(data.categories.get(each, each)) for each in lost]
        labelling.digests[entry] = digest_of(each.round(2).tobytes() for each in truth[:2])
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


def with_masks(data: AnnotatedSet, segmenter: Segmenter, entries: Iterable[Entry]) -> Labelling:
    labelling, values = Labelling(segmenter.model), set()
    for entry in entries:
        mask, size = _mask(data, entry, segmenter), image_size(entry)
        if not is_alike(size, (mask.shape[1], len(mask))):
            raise BitsweepError(
                f"{data.mask_file(entry)} is {mask.shape[1]} x {len(mask)}, but its image "
                f"{size[0]} x {size[1]}. Give it the image's proportions."
            )
        values.update(np.flatnonzero(np.bincount(mask.ravel())).tolist())
        labelling.digests[entry] = digest_of([mask.shape, mask.tobytes()])
    options, count = segmenter.options, segmenter.class_count
    is_white = WHITE in values and values <= {0, WHITE} and (count or 2) == 2
    if is_white and "ignore" not in options.model_fields_set:
        classes = segmenter.model.class_names if count else ("background", "foreground")
        labelling.model = _stating(segmenter.model, classes=classes, ignore=[])
        labelling.notes.append("the masks are black and white, so white is read as class 1")
    elif count:
        end = options.first_class + count
        unknown = sorted(value for value in values - {*options.ignore} if value >= end)
        why = f"values of the masks are none of the model's {count} classes and are left out"
        labelling.notes += left_out(list(map(str, unknown)), why)
    return labelling


def _counts(mask: np.ndarray, segmenter: Segmenter) -> np.ndarray:
    first, count = segmenter.options.first_class, segmenter.class_count or np.inf
    return (mask >= first) & (mask < first + count) & ~np.isin(mask, segmenter.options.ignore)


def _mask(data: AnnotatedSet, entry: Entry, segmenter: Segmenter) -> np.ndarray:
    if not (file := data.mask_file(entry)):
        raise BitsweepError(f"The mask of {entry.name} is gone. Run the sweep again.")
    return read_mask(file, segmenter.class_count == 2 and WHITE not in segmenter.options.ignore)


def _stating(model: ModelInfo, classes: tuple[str, ...], **options: object) -> ModelInfo:
    task = model.task and model.task.model_copy(
        update={"classes": classes, "options": model.task.options | options}
    )
    return model.model_copy(update={"task": task, "class_names": classes})
