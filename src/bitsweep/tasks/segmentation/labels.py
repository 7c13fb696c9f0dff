"""Pairs drawn images with their masks, and the masks' values with a segmenter's classes."""

from collections.abc import Mapping, Sequence

import numpy as np

from bitsweep.data.annotated.annotated_set import AnnotatedSet
from bitsweep.data.annotated.classes import is_object, same_names
from bitsweep.data.annotated.labelling import Labeller, Labelling, stating
from bitsweep.data.annotated.masks import WHITE, are_black_and_white, is_white, read_mask
from bitsweep.data.images.image_set import Entry, digest_of, left_out
from bitsweep.support.errors import BitsweepError
from bitsweep.tasks.segmentation.segmenter import NO_CLASS, Segmenter


class MaskLabels:
    """A data set's masks in a model's class numbers.

    `by_name` gives the class of each value where both sides have names, and is empty otherwise.
    """

    def __init__(self, data: AnnotatedSet, segmenter: Segmenter) -> None:
        self._data, self._options, self._count = data, segmenter.options, segmenter.class_count
        self.names = _names_by_value(data.categories, segmenter)
        self.by_name = _paired(self.names, segmenter.class_names)

    def of(self, entry: Entry) -> np.ndarray:
        """With NO_CLASS where it is ignored, or has a class that the model does not."""
        return self.classes(self.values(entry))

    def values(self, entry: Entry) -> np.ndarray:
        if not (file := self._data.mask_file(entry)):
            raise BitsweepError(f"The mask of {entry.name} is gone. Run the sweep again.")
        return read_mask(file, entry)

    def classes(self, mask: np.ndarray) -> np.ndarray:
        ignored, first = set(self._options.ignore), self._options.first_class
        if self._options.black_and_white:
            ignored, first = ignored - {WHITE}, 0
        is_ignored = np.isin(mask, list(ignored))
        if self._options.black_and_white:
            mask = is_white(mask).astype(np.int32)
        values = np.arange(mask.max() + 1)
        if self.by_name:
            classes = np.array([self.by_name.get(value, NO_CLASS) for value in values.tolist()])
        else:
            classes = values - first
            classes[(classes < 0) | (classes >= (self._count or np.inf))] = NO_CLASS
        return np.where(is_ignored, NO_CLASS, classes[mask])


class MaskLabeller(Labeller):
    no_labels = "no mIoU, as the images have no masks: put a folder `masks` beside `images`"

    def labelled(self, entries: Sequence[Entry]) -> tuple[Sequence[Entry], Sequence[str]]:
        masked = tuple(filter(self.data.mask_file, entries))
        bare = sorted(entry.name for entry in {*entries} - {*masked}) if masked else []
        return masked, left_out(bare, "images have no mask and are left out")

    def pair(self, entries: Sequence[Entry]) -> Labelling:
        return _with_masks(self.data, Segmenter(self.model, self.preprocessing), entries)


def _with_masks(data: AnnotatedSet, segmenter: Segmenter, entries: Sequence[Entry]) -> Labelling:
    labelling, labels = Labelling(segmenter.model), MaskLabels(data, segmenter)
    if _may_be_black_and_white(segmenter) and are_black_and_white(map(labels.values, entries)):
        segmenter = _for_black_and_white(segmenter)
        labelling, labels = Labelling(segmenter.model), MaskLabels(data, segmenter)
        labelling.notes.append("the masks are black and white, so white is read as class 1")
    unknown: set[int] = set()
    for entry in entries:
        classes = labels.classes(mask := labels.values(entry))
        unknown.update(np.flatnonzero(np.bincount(mask[classes == NO_CLASS])).tolist())
        labelling.digests[entry] = digest_of([mask.shape, classes.astype(np.int32).tobytes()])
    options = segmenter.options
    unknown -= {*options.ignore, *range(options.first_class)}
    names = [repr(labels.names.get(value, value)) for value in sorted(unknown)]
    why = f"values of the masks are none of the model's {segmenter.class_count} classes"
    labelling.notes += left_out(names, f"{why} and are left out")
    if entries and data.categories and segmenter.class_names and not labels.by_name:
        labelling.notes.append(
            "the model and the data share no class name, so their classes are paired by number"
        )
    return labelling


def _may_be_black_and_white(segmenter: Segmenter) -> bool:
    options = segmenter.options
    ignores_white = "ignore" in options.model_fields_set and WHITE in options.ignore
    is_open = options.black_and_white is None and not ignores_white
    return is_open and segmenter.class_count in (None, 2)


def _for_black_and_white(segmenter: Segmenter) -> Segmenter:
    classes = segmenter.class_names if segmenter.class_count else ("background", "foreground")
    model = stating(segmenter.model, classes, black_and_white=True)
    return Segmenter(model, segmenter.preprocessing)


def _names_by_value(categories: Mapping[int, str], segmenter: Segmenter) -> dict[int, str]:
    """A list of the objects alone leaves out the value 0, which is then the background."""
    classes, options = segmenter.class_names, segmenter.options
    known = same_names(categories, classes)
    if 0 not in categories or not known:
        return dict(categories)
    if "first_class" in options.model_fields_set:
        first = options.first_class if 0 in known else 0
        return {first + number: name for number, name in categories.items()}
    unlisted = sorted(set(range(len(classes))) - set(known.values()))
    backgrounds = [number for number in unlisted if not is_object(classes[number])]
    if len(known) == len(categories) and unlisted == [0]:
        backgrounds = unlisted
    if not backgrounds or 0 not in known:
        return dict(categories)
    return {0: classes[backgrounds[0]]} | {number + 1: name for number, name in categories.items()}


def _paired(names: Mapping[int, str], classes: Sequence[str]) -> dict[int, int]:
    """The background has many names, so an unknown value 0 is the model's unpaired one."""
    if list(names.values()) == list(classes):
        return dict(zip(names, range(len(classes)), strict=True))
    pairs = same_names(names, classes)
    if not any(is_object(classes[number]) for number in pairs.values()):
        return {}
    free = sorted(set(range(len(classes))) - set(pairs.values()))
    backgrounds = [number for number in free if not is_object(classes[number])]
    if not is_object(names.get(0, "")) and free[:1] == [0]:
        backgrounds.append(0)
    return {0: backgrounds[0]} | pairs if backgrounds else pairs
