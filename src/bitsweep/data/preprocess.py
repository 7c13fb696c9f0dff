"""The preprocess step: decides which inputs calibrate, score and check a model, and how."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from bitsweep.data.annotated.draw import annotated_images, draw_annotated, takes_annotations
from bitsweep.data.annotated.readers import is_description
from bitsweep.data.arrays import read_arrays, read_labels, read_raw_labels
from bitsweep.data.draw import draw_indices
from bitsweep.data.images.draw import assumptions, draw_image_inputs
from bitsweep.data.images.image_set import digest_of
from bitsweep.data.images.readers import kind_of
from bitsweep.data.inputs import Inputs
from bitsweep.data.sentences.draw import bundled_sentences, draw_sentences
from bitsweep.data.sentences.encode import require_vocabulary
from bitsweep.data.sentences.table import has_lines
from bitsweep.data.sentences.tokenizer import shipped_tokenizer, tokenizer_of
from bitsweep.data.settings import Split
from bitsweep.data.stated import with_task
from bitsweep.data.text import draw_windows
from bitsweep.data.tokens import token_count
from bitsweep.models.image_input import preprocessing_of
from bitsweep.results.inputs import DrawnInputs
from bitsweep.results.model import Export, ModelInfo
from bitsweep.results.task import CUSTOM, StatedTask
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
    model = with_task(model, task)
    with split.decoding():
        return _draw(split, overrides, model, tokenizer, task)


def _draw(
    split: Split,
    overrides: Mapping[str, Any],
    model: ModelInfo,
    tokenizer: str | None,
    task: StatedTask | None,
) -> Inputs:
    kind = kind_of(split.path)
    if split.name == "calibration" and kind != "arrays":
        # Its statistics are summed position by position.
        model = model.at_usual_sizes()
    if kind == "arrays" and split.path:
        inputs = _arrays(model, split, split.path)
    elif (tokenizer := tokenizer_of(model, tokenizer)) and (split.path or split.name != "check"):
        inputs = _texts(model, split, tokenizer, kind)
    elif kind in ("text", "table") and (model.outputs or model.takes_images):
        fix = "Give images or an .npz" if model.takes_images else "Set task.tokenizer in its file"
        raise BitsweepError(f"The model has no tokenizer for {split.path}. {fix}.")
    elif model.takes_images:
        inputs = _images(model, split, overrides, is_stated=task is not None)
    elif task and takes_annotations(task):
        shapes = ", ".join(f"{each.name} {list(each.shape)}" for each in model.inputs)
        raise BitsweepError(
            f"The task {task.name} needs a model that takes one image, and this one takes {shapes}."
        )
    else:
        inputs = _random(model, split)
    return _noting(inputs, *["seeded random weights"] * model.has_random_weights)


def _arrays(model: ModelInfo, split: Split, path: str) -> Inputs:
    arrays = read_arrays(path, model.inputs)
    rows = draw_indices(len(arrays[0]), split)
    labels = raw = None
    notes: list[str] = []
    if model.task and model.task.name == CUSTOM:
        raw = read_raw_labels(path, model)
    elif model.outputs:
        labels, notes = read_labels(path, model, len(arrays[0]))
    row_labels = () if labels is None else tuple(labels[list(rows)].tolist())
    contents = (each[row].tobytes() for row in rows for each in (*arrays, raw) if each is not None)
    return Inputs(
        model=model,
        dataset=Path(path).name,
        notes=tuple(notes),
        arrays=path,
        rows=rows,
        row_labels=row_labels,
        digest=digest_of(chain(contents, row_labels)),
    )


def _texts(model: ModelInfo, split: Split, tokenizer: str, kind: str) -> Inputs:
    if kind == "table" and model.text == "causal":
        raise BitsweepError(
            f"A language model is scored on running text. Give {split.path} as a .txt."
        )
    if kind == "table" and not model.outputs:
        return bundled_sentences(model, split.count, tokenizer)
    is_embedder = bool(model.outputs) and model.task is not None and model.task.name == "embedding"
    if kind == "table" or (kind == "text" and is_embedder and has_lines(split.path or "")):
        return draw_sentences(model, split, tokenizer)
    return _windows(model, split, tokenizer)


def _windows(model: ModelInfo, split: Split, tokenizer: str) -> Inputs:
    path = split.path if kind_of(split.path) == "text" else None
    tokens = tuple(draw_windows(path, tokenizer, token_count(model.at_usual_sizes()), split))
    require_vocabulary(model, tokens)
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


def _images(
    model: ModelInfo, split: Split, overrides: Mapping[str, Any], is_stated: bool
) -> Inputs:
    how = preprocessing_of(model, overrides)
    if _is_annotated(model, split):
        inputs = draw_annotated(model, split, how)
    else:
        inputs = draw_image_inputs(model, split, how, is_stated)
    return _noting(inputs, *assumptions(model, how, overrides))


def _is_annotated(model: ModelInfo, split: Split) -> bool:
    if takes_annotations(model.task) or (split.path and is_description(split.path)):
        return True
    # Export draws its check before the task is known.
    return bool(split.name == "check" and split.path and annotated_images(split.path, None))


def _noting(inputs: Inputs, *notes: str) -> Inputs:
    return inputs.model_copy(update={"notes": (*inputs.notes, *notes)})
