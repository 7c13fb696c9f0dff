"""The preprocess step: decides which inputs calibrate, score and check a model, and how."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from bitsweep.datasets.arrays import read_arrays, read_labels
from bitsweep.datasets.draw import draw_images, draw_indices
from bitsweep.datasets.image_set import digest_of
from bitsweep.datasets.inputs import Inputs
from bitsweep.datasets.label_order import why_no_top1
from bitsweep.datasets.readers import NO_LABELS, kind_of, read_dataset, read_unlabelled
from bitsweep.datasets.sample import bundled_sample
from bitsweep.datasets.storage import read_bytes
from bitsweep.datasets.text import token_windows
from bitsweep.errors import BitsweepError
from bitsweep.files import read_result, write_result
from bitsweep.models.info import ModelInfo, TensorInfo
from bitsweep.settings import Preprocessing, Split
from bitsweep.steplog import terminal

_RANDOM_SCORED = 128
_FIRST_SEEDS = {"check": 1 << 28, "calibration": 2 << 28, "evaluation": 3 << 28}
_TEXT_POOL_SHARE = 3
"""Texts are short, so a third calibrates."""


def preprocess(
    info_path: Path, split: Split, overrides: Mapping[str, Any], inputs_path: Path
) -> None:
    """`overrides` replace parts of the model's own preprocessing."""
    tokenizer = read_result(info_path).get("tokenizer")
    inputs = draw_inputs(ModelInfo.read(info_path), split, overrides, tokenizer)
    if split.name == "evaluation":
        terminal.info("%s", "; ".join([f"{len(inputs)} from {inputs.dataset}", *inputs.notes]))
    settings = {**split.model_dump(), "preprocessing": overrides}
    write_result(inputs_path, settings, {"count": len(inputs), "inputs": inputs.model_dump()})


def draw_inputs(
    model: ModelInfo, split: Split, overrides: Mapping[str, Any], tokenizer: str | None = None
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
    if masked := sum(any(np.isinf(each[row]).any() for each in arrays) for row in rows):
        notes.append(f"{masked} samples hold minus infinity")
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
    windows = token_windows(path, tokenizer, model.inputs[0].shape[1])
    own = split if path else split.model_copy(update={"pooled": True})
    tokens = tuple(windows[i] for i in sorted(draw_indices(len(windows), own, _TEXT_POOL_SHARE)))
    name = Path(path).name if path else "bundled text"
    return Inputs(model=model, dataset=name, tokens=tokens, digest=digest_of(tokens))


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
    if split.name == "check" and not split.path:
        images = bundled_sample()
        entries = images.entries[: split.count]
    else:
        own_folder = split.name == "calibration" and not split.pooled and split.path
        images = read_unlabelled(own_folder) if own_folder else read_dataset(split.path)
        entries = draw_images(images.entries, split)
    notes = list(images.notes)
    own = model.preprocessing or Preprocessing()
    preprocessing = Preprocessing(**{**own.model_dump(), **overrides})
    if split.name != "check" and (reason := why_no_top1(model, preprocessing)):
        # These notes offer top-1, which only an ImageNet classifier can have.
        notes = [note for note in notes if split.path and note != NO_LABELS]
        notes.append(f"no top-1, as {reason}")
    if model.preprocessing is None:
        notes += _assumptions(model.inputs[0], preprocessing, overrides)
    return Inputs(
        model=model,
        dataset=images.name,
        notes=tuple(notes),
        preprocessing=preprocessing,
        images=entries,
        digest=digest_of(
            part
            for entry in sorted(entries, key=lambda entry: entry.place)
            for part in (read_bytes(entry), entry.box, entry.label)
        ),
    )


def _assumptions(tensor: TensorInfo, used: Preprocessing, given: Mapping[str, Any]) -> list[str]:
    values = used.model_dump(mode="json") | {"layout": tensor.image_layout(used.layout)}
    keys = ["layout", "channel_order", "crop"]
    if tensor.dtype != "uint8":
        keys += ["pixel_range", "mean", "std"]
    assumed = ", ".join(f"{key} {values[key]}" for key in keys if key not in given)
    fix = "A file under config/model/ can set its `preprocessing`"
    return [f"assumed the usual ImageNet preprocessing: {assumed}. {fix}"] if assumed else []
