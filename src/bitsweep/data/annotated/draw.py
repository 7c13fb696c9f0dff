"""Draws a split of annotated images, for a detector or a segmenter."""

from collections.abc import Sequence

from bitsweep.data.annotated.annotated_set import AnnotatedSet
from bitsweep.data.annotated.labelling import Labelling, with_boxes, with_names
from bitsweep.data.annotated.mask_labels import with_masks
from bitsweep.data.annotated.readers import is_description, read_annotated
from bitsweep.data.draw import in_drawing_order, in_reading_order
from bitsweep.data.images.encode import ImageSamples
from bitsweep.data.images.image_set import Entry, digest_of, left_out
from bitsweep.data.images.readers import read_dataset, read_unlabelled
from bitsweep.data.images.screening import screen
from bitsweep.data.settings import Split
from bitsweep.models.detector import Detector
from bitsweep.models.segmenter import Segmenter
from bitsweep.results.inputs import InputList
from bitsweep.results.model import ModelInfo
from bitsweep.results.preprocessing import Preprocessing
from bitsweep.results.task import StatedTask
from bitsweep.support.errors import BitsweepError

DETECTION, SEGMENTATION = "detection", "segmentation"
_NO_LABELS = {
    DETECTION: "no mAP, as the images have no boxes: give COCO's JSON or YOLO's data.yaml",
    SEGMENTATION: "no mIoU, as the images have no masks: put a folder `masks` beside `images`",
}


def takes_annotations(task: StatedTask | None) -> bool:
    return task is not None and task.name in _NO_LABELS


def annotated_images(path: str, task: StatedTask | None) -> AnnotatedSet | None:
    """A folder's faulty annotations stop only a model that is known to need them."""
    try:
        return read_annotated(path, wants_masks=task is not None and task.name == SEGMENTATION)
    except BitsweepError:
        if takes_annotations(task) or is_description(path):
            raise
        return None


def draw_annotated(model: ModelInfo, split: Split, preprocessing: Preprocessing) -> InputList:
    """A model of another task gets the images alone. The split `check` adds the classes' names."""
    found = annotated_images(split.path, model.task) if split.path else None
    data = found or _plain(split)
    task = model.task.name if model.task and split.name != "check" else None
    entries, notes = data.entries, list(data.notes)
    if data.training and split.name == "calibration":
        entries = data.training
    if data.training:
        split = split.model_copy(update={"pooled": False})
    has_labels = bool(found) and task == DETECTION and data.has_boxes(entries)
    if task == DETECTION:
        notes += data.stray_boxes(entries)
    if task == SEGMENTATION and (masked := tuple(filter(data.mask_file, entries))):
        bare = sorted(entry.name for entry in {*entries} - {*masked})
        notes += left_out(bare, "images have no mask and are left out")
        entries, has_labels = masked, True
    is_bundled = split.name == "check" and not split.path
    contents, faults = screen(
        entries if is_bundled else in_drawing_order(entries, split), split.count
    )
    drawn = in_reading_order(contents, split)
    # A library takes its names from the split `check`, which export draws without outputs.
    named = model.task.name if model.task and model.outputs else None
    labelling = _labelling(data, model, preprocessing, named, drawn if has_labels else None)
    notes += [*faults, *labelling.notes]
    if has_labels and not (drawn := tuple(filter(labelling.digests.__contains__, drawn))):
        raise BitsweepError(f"No image is left: {notes[-1]}. Correct their width and height.")
    is_apart = split.name == "calibration" and not split.pooled
    return InputList(
        model=labelling.model,
        dataset=data.name,
        notes=(*notes, *([_NO_LABELS[task]] if task in _NO_LABELS and not has_labels else [])),
        calibration_notes=tuple(f"in calibration, {note}" for note in faults if is_apart),
        samples=ImageSamples(items=drawn, preprocessing=preprocessing),
        annotations=split.path if has_labels and split.path else "",
        encoding=split.encoding,
        digest=digest_of(sorted(contents[e] + labelling.digests.get(e, "") for e in drawn)),
    )


def _plain(split: Split) -> AnnotatedSet:
    if split.path and split.name == "calibration" and not split.pooled:
        images = read_unlabelled(split.path)
    else:
        images = read_dataset(split.path, needs_labels=False)
    notes = tuple(note for note in images.notes if "top-1" not in note and "ImageNet" not in note)
    return AnnotatedSet(images.name, images.entries, notes)


def _labelling(
    data: AnnotatedSet,
    model: ModelInfo,
    how: Preprocessing,
    task: str | None,
    labelled: Sequence[Entry] | None,
) -> Labelling:
    if task == DETECTION:
        detector = Detector(model, how)
        return with_boxes(data, detector, labelled) if labelled else with_names(data, detector)
    if task == SEGMENTATION:
        return with_masks(data, Segmenter(model, how), labelled or ())
    return Labelling(model)
