"""The images that calibrate, score or check a model, with their labels and preprocessing."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from bitsweep.data.draw import in_drawing_order, in_reading_order
from bitsweep.data.images.class_folders import NUMBERED_FOLDERS
from bitsweep.data.images.encode import ImageSamples
from bitsweep.data.images.image_set import ImageSet, digest_of, left_out
from bitsweep.data.images.label_order import reordered_outputs, why_no_top1
from bitsweep.data.images.readers import NO_LABELS, read_calibration, read_dataset
from bitsweep.data.images.sample import bundled_sample
from bitsweep.data.images.screening import screen
from bitsweep.data.images.user_labels import read_user_labels
from bitsweep.data.labels import match_listed
from bitsweep.data.settings import Split
from bitsweep.data.stated import with_class_names
from bitsweep.results.inputs import InputList
from bitsweep.results.model import IMAGENET_CLASSES, ModelInfo
from bitsweep.results.preprocessing import Preprocessing
from bitsweep.results.task import CUSTOM
from bitsweep.support.errors import BitsweepError

_NO_USER_LABELS = (
    "no top-1, as the images have no labels: sort them into a folder for each class, or add a "
    "labels.csv of file names and labels"
)


class _Labelled(NamedTuple):
    """The labels of `images` are indices into `names`."""

    images: ImageSet
    names: tuple[str, ...]


def draw_image_inputs(
    model: ModelInfo, split: Split, preprocessing: Preprocessing, is_stated: bool
) -> InputList:
    """`is_stated` says that the task is the user's word, and not only the library's."""
    is_custom, is_separate = _task_name(model) == CUSTOM, split.is_separate_calibration
    labelled, on_labels = _find_labels(model, split, preprocessing, is_stated)
    if labelled and not is_custom:
        model = with_class_names(model, labelled.names)
    if split.name == "check":
        # The library keeps the names of the classes. Its check needs no labels.
        labelled = None
    images = labelled.images if labelled else _plain_images(model, split, preprocessing)
    if split.name == "calibration" and not split.path:
        # A tenth of the sample would be too few.
        images, split = bundled_sample(seed=1), split.model_copy(update={"pooled": False})
    is_bundled = split.name == "check" and not split.path
    drawn = images.entries if is_bundled else in_drawing_order(images.entries, split)
    contents, screening_notes = screen(drawn, split.count)
    entries = in_reading_order(contents, split)
    notes = [*images.notes, *screening_notes]
    calibration_notes = [f"in calibration.path, {note}" for note in notes] if is_separate else []
    if split.name == "evaluation" and split.pooled:
        # Nothing else would tell of these, as only this split's notes reach every row.
        pool = in_drawing_order(images.entries, split.model_copy(update={"name": "calibration"}))
        notes += [f"in the calibration pool, {note}" for note in screen(pool, None).notes]
    no_top1 = None if labelled or split.name == "check" else why_no_top1(model, preprocessing)
    if no_top1:
        # These notes offer top-1 by ImageNet's labels, which only its classifiers can have.
        notes = [note for note in notes if split.path and note not in (NO_LABELS, NUMBERED_FOLDERS)]
        if any(entry.label is not None for entry in entries):
            notes.append("the labels of the images are not used")
        if _takes_user_labels(model, is_stated) and not is_custom:
            notes += on_labels or [_NO_USER_LABELS]
        elif _task_name(model) in ("", "classification"):
            notes.append(f"no top-1, as {no_top1}")
    indices = tuple(entry.label or 0 for entry in entries) if labelled else ()
    raw = tuple(labelled.names[index] for index in indices) if labelled and is_custom else ()
    hashed = sorted(ascii((contents[entry], entry.box, entry.label)) for entry in entries)
    return InputList(
        model=model,
        samples=ImageSamples(items=entries, preprocessing=preprocessing),
        dataset=images.name,
        notes=tuple(notes),
        calibration_notes=tuple(calibration_notes),
        row_labels=() if raw else indices,
        raw_labels=raw,
        digest=digest_of([*hashed, *sorted(raw)]),
    )


def _task_name(model: ModelInfo) -> str:
    return model.task.name if model.task else ""


def _find_labels(
    model: ModelInfo, split: Split, preprocessing: Preprocessing, is_stated: bool
) -> tuple[_Labelled | None, list[str]]:
    """Labels that are not simply ImageNet's indices, or the note on why those cannot be used."""
    task, is_scored = _task_name(model), not split.is_separate_calibration
    labelled, notes = None, []
    if split.path and _takes_user_labels(model, is_stated):
        try:
            labelled = _user_labels(model, split.path, is_scored)
        except BitsweepError as error:
            if is_stated and is_scored and split.name != "check":
                raise
            notes = [f"the labels are not used: {error}".rstrip(".")]
    elif split.path and not task and _has_user_classes(model):
        labelled = _folder_for_each_output(model, split.path, is_scored)
    if task in ("", "classification") and (outputs := reordered_outputs(model, preprocessing)):
        labelled = _imagenets_by_name(model, split, outputs) or labelled
    if labelled and is_stated and task != CUSTOM and not why_no_top1(model, preprocessing):
        labelled = None if _are_imagenets(split.path) else labelled
    return labelled, notes


def assumptions(model: ModelInfo, used: Preprocessing, given: Mapping[str, Any]) -> list[str]:
    """The note for a model that brings no preprocessing, on the keys that were not `given`."""
    if model.preprocessing:
        return []
    tensor = model.inputs[0]
    values = used.model_dump(mode="json") | {"layout": tensor.image_layout(used.layout)}
    framings = {"letterbox": ["pad_value", "pad_position"], "squash": ["crop_mode"]}
    framing = framings.get(used.crop_mode, ["crop"])
    keys = ["channel_order", *framing]
    if tensor.dtype != "uint8":
        keys += ["pixel_range", "mean", "std"]
    is_stated = not given.keys().isdisjoint([*keys, "crop_mode"])
    if len(tensor.image_layouts) > 1:
        keys.insert(0, "layout")
    if not (assumed := ", ".join(f"{key} {values[key]}" for key in keys if key not in given)):
        return []
    if is_stated:
        return [f"its `preprocessing` leaves these keys at their defaults: {assumed}"]
    fix = "A file under config/model/ can set its `preprocessing`"
    return [f"assumed the usual ImageNet preprocessing: {assumed}. {fix}"]


def _takes_user_labels(model: ModelInfo, is_stated: bool) -> bool:
    if not model.task:
        # A file that names each of its scores is a classifier.
        return len(model.class_names) == model.classes and _has_user_classes(model)
    if model.task.name not in ("classification", CUSTOM):
        return False
    return is_stated or _has_user_classes(model)


def _has_user_classes(model: ModelInfo) -> bool:
    # With that many classes, ImageNet's numbers would pass for the model's own.
    return 0 < (model.classes or 0) < IMAGENET_CLASSES and not model.has_random_weights


def _folder_for_each_output(model: ModelInfo, path: str, is_scored: bool) -> _Labelled | None:
    """Only such labels show that a model with no task is a classifier."""
    with suppress(BitsweepError):
        found = read_user_labels(path, is_scored)
        if found and found.are_folders and len({*found.labels} - {""}) == model.classes:
            return _user_labels(model, path, is_scored)
    return None


def _are_imagenets(path: str | None) -> bool:
    with suppress(BitsweepError):
        return any(entry.label is not None for entry in read_dataset(path).entries)
    return False


def _imagenets_by_name(
    model: ModelInfo, split: Split, outputs: Mapping[int, int]
) -> _Labelled | None:
    """`outputs` gives the model's output for each of ImageNet's indices."""
    if split.name == "check" or split.is_separate_calibration:
        return None
    if not split.path or not _are_imagenets(split.path):
        return None
    images = read_dataset(split.path)
    entries = [e.labelled(outputs[e.label or 0]) for e in images.entries if e.label in outputs]
    unknown = [entry.base_name for entry in images.entries if entry.label not in outputs]
    notes = left_out(unknown, "images are of a class that the model does not name and are left out")
    images = replace(images, entries=tuple(entries), notes=(*images.notes, *notes))
    return _Labelled(images, model.class_names) if entries else None


def _plain_images(model: ModelInfo, split: Split, preprocessing: Preprocessing) -> ImageSet:
    if split.is_separate_calibration and split.path:
        return read_calibration(split.path)
    needs_labels = split.name != "check" and not why_no_top1(model, preprocessing)
    return read_dataset(split.path, needs_labels)


def _user_labels(model: ModelInfo, path: str, is_scored: bool) -> _Labelled | None:
    if not (found := read_user_labels(path, is_scored)):
        return None
    images, labels, are_folders, listed = found
    if model.task and model.task.name == CUSTOM:
        names = tuple(sorted(set(labels)))
        numbers = {name: index for index, name in enumerate(names) if name}
        indices = [numbers.get(label) for label in labels]
        missing = indices.count(None)
        notes: tuple[str, ...] = ()
        if missing:
            notes = (f"{missing} inputs are left out, as they have no label",)
    else:
        indices, names, notes = match_listed(labels, listed, model, path, are_folders)
    pairs = zip(images.entries, indices, strict=True)
    entries = tuple(entry.labelled(index) for entry, index in pairs if index is not None)
    return _Labelled(replace(images, entries=entries, notes=(*images.notes, *notes)), names)
