"""Draws a split of annotated images, for a detector or a segmenter."""

from bitsweep.data.annotated.annotated_set import AnnotatedSet
from bitsweep.data.annotated.labelling import Labeller, Labelling
from bitsweep.data.annotated.readers import is_description, read_annotated
from bitsweep.data.draw import in_drawing_order, in_reading_order
from bitsweep.data.images.encode import ImageSamples
from bitsweep.data.images.image_set import digest_of
from bitsweep.data.images.readers import read_dataset, read_unlabelled
from bitsweep.data.images.screening import screen
from bitsweep.data.settings import Split
from bitsweep.results.inputs import InputList
from bitsweep.results.model import ModelInfo
from bitsweep.results.preprocessing import Preprocessing
from bitsweep.results.task import StatedTask
from bitsweep.support.errors import BitsweepError

DETECTION, SEGMENTATION = "detection", "segmentation"


def takes_annotations(task: StatedTask | None) -> bool:
    return task is not None and task.name in (DETECTION, SEGMENTATION)


def annotated_images(path: str, task: StatedTask | None) -> AnnotatedSet | None:
    """A folder's faulty annotations stop only a model that is known to need them."""
    try:
        return read_annotated(path, wants_masks=task is not None and task.name == SEGMENTATION)
    except BitsweepError:
        if takes_annotations(task) or is_description(path):
            raise
        return None


def draw_annotated(
    model: ModelInfo,
    split: Split,
    preprocessing: Preprocessing,
    labeller_type: type[Labeller] | None,
) -> InputList:
    """Without a labeller, the images come alone. The split `check` adds the classes' names."""
    data = (split.path and annotated_images(split.path, model.task)) or _plain(split)
    labeller = labeller_type(data, model, preprocessing) if labeller_type else None
    entries, notes = data.entries, list(data.notes)
    if data.training and split.name == "calibration":
        entries = data.training
    if data.training:
        split = split.model_copy(update={"pooled": False})
    has_labels, on_missing_labels = False, []
    if labeller and split.name != "check":
        labelled, on_leftovers = labeller.labelled(entries)
        entries, has_labels = tuple(labelled) or entries, bool(labelled)
        notes += on_leftovers
        on_missing_labels = [] if has_labels else [labeller.no_labels]
    is_bundled = split.name == "check" and not split.path
    contents, faults = screen(
        entries if is_bundled else in_drawing_order(entries, split), split.count
    )
    drawn = in_reading_order(contents, split)
    # A library takes its names from the split `check`, which export draws without outputs.
    labelling = Labelling(model)
    if labeller and model.outputs:
        labelling = labeller.pair(drawn if has_labels else ())
    notes += [*faults, *labelling.notes]
    if has_labels and not (drawn := tuple(filter(labelling.digests.__contains__, drawn))):
        raise BitsweepError(f"No image is left: {notes[-1]}. Correct their width and height.")
    on_calibration = faults if split.is_separate_calibration else ()
    return InputList(
        model=labelling.model,
        dataset=data.name,
        notes=(*notes, *on_missing_labels),
        calibration_notes=tuple(f"in calibration, {note}" for note in on_calibration),
        samples=ImageSamples(items=drawn, preprocessing=preprocessing),
        annotations=split.path if has_labels and split.path else "",
        encoding=split.encoding,
        digest=digest_of(sorted(contents[e] + labelling.digests.get(e, "") for e in drawn)),
    )


def _plain(split: Split) -> AnnotatedSet:
    if split.path and split.is_separate_calibration:
        images = read_unlabelled(split.path)
    else:
        images = read_dataset(split.path, needs_labels=False)
    notes = tuple(note for note in images.notes if "top-1" not in note and "ImageNet" not in note)
    return AnnotatedSet(images.name, images.entries, notes)
