"""The preprocess step: decides which inputs calibrate, score and check a model, and how."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from bitsweep.data.arrays import read_arrays, read_labels
from bitsweep.data.draw import draw_indices, in_drawing_order, in_reading_order
from bitsweep.data.images.class_folders import NUMBERED_FOLDERS
from bitsweep.data.images.image_set import digest_of
from bitsweep.data.images.label_order import why_no_top1
from bitsweep.data.images.readers import NO_LABELS, kind_of, read_dataset, read_unlabelled
from bitsweep.data.images.screening import screen
from bitsweep.data.inputs import Inputs
from bitsweep.data.settings import Split
from bitsweep.data.stated import with_task
from bitsweep.data.text import draw_windows
from bitsweep.results.inputs import DrawnInputs
from bitsweep.results.model import Export, ModelInfo, TensorInfo
from bitsweep.results.preprocessing import Preprocessing
from bitsweep.results.task import StatedTask
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import terminal

_RANDOM_SCORED = 128
_FIRST_SEEDS = {"check": 1 << 28, "calibration": 2 << 28, "evaluation": 3 << 28}


def preprocess(
    info_path: Path,
    split: Split,
    overrides: Mapping[str, Any],
    inputs_path: Path,
    task: StatedTask | None = None,
) -> None:
    """`overrides` replace parts of the model's own preprocessing, and `task` of its task."""
    exported = Export.read(info_path)
    inputs = draw_inputs(split, overrides, with_task(exported.model, task), exported.tokenizer)
    if split.name == "evaluation":
        terminal.info("%s", "; ".join([f"{len(inputs)} from {inputs.dataset}", *inputs.notes]))
    settings = {**split.model_dump(), "preprocessing": overrides}
    DrawnInputs(settings=settings, count=len(inputs), inputs=inputs).write(inputs_path)


def draw_inputs(
    split: Split, overrides: Mapping[str, Any], model: ModelInfo, tokenizer: str | None = None
) -> Inputs:
    """The split `check` needs no `model.outputs`, so export can draw it."""
    kind = kind_of(split.path)
    if kind == "arrays" and split.path:
        inputs = _arrays(model, split, split.path)
    elif model.text and tokenizer and (split.path or split.name != "check"):
        inputs = _text(model, split, tokenizer)
    elif kind == "text":
        raise BitsweepError(f"The model has no tokenizer for {split.path}. Give images or an .npz.")
    elif model.takes_images:
        inputs = _images(model, split, overrides)
    else:
        inputs = _random(model, split)
    if model.has_random_weights:
        inputs = inputs.model_copy(update={"notes": (*inputs.notes, "seeded random weights")})
    return inputs


def _arrays(model: ModelInfo, split: Split, path: str) -> Inputs:
    arrays = read_arrays(path, model.inputs)
    rows = draw_indices(len(arrays[0]), split)
    labels, notes = read_labels(path, model, len(arrays[0])) if model.outputs else (None, [])
    row_labels = () if labels is None else tuple(labels[list(rows)].tolist())
    contents = (each[row].tobytes() for row in rows for each in arrays)
    return Inputs(
        model=model,
        dataset=Path(path).name,
        notes=tuple(notes),
        arrays=path,
        rows=rows,
        row_labels=row_labels,
        digest=digest_of(chain(contents, row_labels)),
    )


def _text(model: ModelInfo, split: Split, tokenizer: str) -> Inputs:
    path = split.path if kind_of(split.path) == "text" else None
    tokens = tuple(draw_windows(path, tokenizer, model.inputs[0].shape[1], split))
    is_ignored = split.path and not path
    notes = ("takes text, so the images of the data set are not used",) if is_ignored else ()
    name = Path(path).name if path else "bundled text"
    return Inputs(model=model, dataset=name, notes=notes, tokens=tokens, digest=digest_of(tokens))


def _random(model: ModelInfo, split: Split) -> Inputs:
    first = _FIRST_SEEDS[split.name] + (split.seed << 32)
    seeds = tuple(range(first, first + (split.count or _RANDOM_SCORED)))
    return Inputs(
        model=model,
        dataset="seeded random inputs",
        notes=("takes no image and was given no .npz, so its inputs are seeded random numbers",),
        seeds=seeds,
        digest=digest_of([*seeds, *model.inputs]),
    )


def _images(model: ModelInfo, split: Split, overrides: Mapping[str, Any]) -> Inputs:
    own = model.preprocessing or Preprocessing()
    preprocessing = Preprocessing(**{**own.model_dump(), **overrides})
    is_check = split.name == "check"
    no_top1 = None if is_check else why_no_top1(model, preprocessing)
    is_own_calibration = split.name == "calibration" and not split.pooled
    if is_own_calibration and split.path:
        images = read_unlabelled(split.path)
    else:
        images = read_dataset(split.path, needs_labels=not (is_check or no_top1))
    is_bundled = is_check and not split.path
    drawn = images.entries if is_bundled else in_drawing_order(images.entries, split)
    contents, screening_notes = screen(drawn, split.count)
    entries = in_reading_order(contents, split)
    notes = [*images.notes, *screening_notes]
    calibration_notes = [f"in calibration.path, {note}" for note in notes if is_own_calibration]
    if split.name == "evaluation" and split.pooled:
        # Nothing else would tell of these, as only this split's notes reach every row.
        pool = in_drawing_order(images.entries, split.model_copy(update={"name": "calibration"}))
        notes += [f"in the calibration pool, {note}" for note in screen(pool, None).notes]
    if no_top1:
        # These notes offer top-1, which only an ImageNet classifier can have.
        offers = (NO_LABELS, NUMBERED_FOLDERS)
        notes = [note for note in notes if split.path and note not in offers]
        has_labels = any(entry.label is not None for entry in entries)
        notes += ["the labels of the images are not used"] * has_labels
        notes.append(f"no top-1, as {no_top1}")
    if model.preprocessing is None:
        notes += _assumptions(model.inputs[0], preprocessing, overrides)
    return Inputs(
        model=model,
        dataset=images.name,
        notes=tuple(notes),
        calibration_notes=tuple(calibration_notes),
        preprocessing=preprocessing,
        images=entries,
        digest=digest_of(sorted(ascii((contents[e], e.box, e.label)) for e in entries)),
    )


def _assumptions(tensor: TensorInfo, used: Preprocessing, given: Mapping[str, Any]) -> list[str]:
    values = used.model_dump(mode="json") | {"layout": tensor.image_layout(used.layout)}
    keys = ["channel_order", "crop"]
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
