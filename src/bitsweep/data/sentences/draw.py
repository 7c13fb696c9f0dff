"""The rows of a table that calibrate, score or check a text model."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bitsweep.data.draw import draw_indices
from bitsweep.data.images.image_set import digest_of, left_out
from bitsweep.data.labels import UnusableLabels, label_key, match_labels
from bitsweep.data.sentences.columns import find_columns, is_title
from bitsweep.data.sentences.encode import tokenize
from bitsweep.data.sentences.files import calibrating_files, scored_files
from bitsweep.data.sentences.settings import TextOptions
from bitsweep.data.sentences.table import names_of_numbers, read_table, require_size
from bitsweep.data.settings import Split
from bitsweep.data.stated import CLASSIFYING, with_class_names
from bitsweep.data.text import BUNDLED, MOST_TOKENS
from bitsweep.data.tokens import token_count
from bitsweep.results.inputs import InputList
from bitsweep.results.model import ModelInfo
from bitsweep.results.task import CUSTOM
from bitsweep.support.errors import BitsweepError

_TIMED_TEXTS = 32
"""Where each has its own length, it takes this many to show the usual time."""
_NO_LABELS = "no accuracy, as no column is called `label`: rename it, or set task.label"
_UNUSED_LABELS = (
    "the table's labels are not used, as only the task text-classification or a task of your own "
    "reads them"
)


class _Text(NamedTuple):
    name: str
    texts: tuple[str, ...]
    label: str
    class_index: int | None = None


def draw_sentences(model: ModelInfo, split: Split, tokenizer: str) -> InputList:
    is_separate = split.is_separate_calibration
    files = (calibrating_files if is_separate else scored_files)(split.path or "")
    require_size(files)
    texts, notes = _read(files, model)
    task = model.task.name if model.task else ""
    has_labels = any(text.label for text in texts)
    if task in CLASSIFYING and has_labels:
        try:
            model, texts, on_labels = _with_classes(model, texts, str(files[0]))
            notes += on_labels
        except UnusableLabels as error:
            if split.name == "evaluation":
                raise
            notes.append(f"the labels are not used: {error}".rstrip("."))
    elif task in CLASSIFYING and not is_separate:
        notes.append(_NO_LABELS)
    elif has_labels and task != CUSTOM and not is_separate:
        notes.append(_UNUSED_LABELS)
    if split.name == "check" and model.inputs[0].open_axes:
        split = split.model_copy(update={"count": max(split.count or 0, _TIMED_TEXTS)})
    indices = draw_indices(len(texts), split)
    _require_count(len(indices), token_count(model), split)
    drawn = [texts[i] for i in (sorted(indices) if split.name == "evaluation" else indices)]
    samples, on_lengths = tokenize(model, tokenizer, [(text.name, text.texts) for text in drawn])
    notes += on_lengths
    tokens = [(sentence.ids, sentence.types) for sentence in samples.items]
    labels = tuple(text.class_index for text in drawn if text.class_index is not None)
    raw = tuple(text.label for text in drawn) if task == CUSTOM and has_labels else ()
    return InputList(
        model=model,
        dataset=files[0].name,
        notes=tuple(notes),
        calibration_notes=tuple(f"in {files[0].name}, {note}" for note in notes if is_separate),
        samples=samples,
        row_labels=labels,
        raw_labels=raw,
        digest=digest_of([*tokens, samples.padding, labels, raw]),
    )


def bundled_sentences(model: ModelInfo, count: int | None, tokenizer: str) -> InputList:
    """Padded, as a table's would be. They check an export, which the task's keys must not reach."""
    texts = re.split(r"(?<=\.)\s+", BUNDLED.read_text("utf-8"))[:count]
    named = [(f"sentence {index}", (text,)) for index, text in enumerate(texts)]
    samples, notes = tokenize(model, tokenizer, named)
    return InputList(model=model, samples=samples, dataset="bundled text", notes=notes)


def _read(files: Sequence[Path], model: ModelInfo) -> tuple[list[_Text], list[str]]:
    options, texts, notes = TextOptions.of(model.task), [], []
    for file in files:
        table = read_table(file, lambda cell: is_title(cell, options))
        if not table.rows:
            continue
        columns = find_columns(table, options, model.class_names, str(file))
        wanted, label = columns.texts, columns.label
        if len(wanted) > 1 and model.task and model.task.name == "embedding":
            wanted = wanted[:1]
            notes.append("of the two columns of text, only the first is embedded")
        names = (
            _label_names(file, table.header[label], model)
            if table.header and label is not None
            else {}
        )
        unit = "row" if file.suffix.lower() == ".parquet" else "line"
        for number, cells in table.rows[columns.has_unknown_header :]:
            given = "" if label is None else names.get(cells[label], cells[label])
            name = f"{file.name}, {unit} {number}"
            texts.append(_Text(name, tuple(cells[index] for index in wanted), given))
    notes += left_out([text.name for text in texts if not any(text.texts)], "rows have no text")
    if not (texts := [text for text in texts if any(text.texts)]):
        raise BitsweepError(f"{files[0]} holds no texts. Give a table with a column `text`.")
    return texts, list(dict.fromkeys(notes))


def _label_names(file: Path, column: str, model: ModelInfo) -> dict[str, str]:
    """A data set may number the model's classes in another order."""
    names = names_of_numbers(file, column)
    are_the_models = set(map(label_key, names)) <= set(map(label_key, model.class_names))
    return {str(index): name for index, name in enumerate(names) if are_the_models}


def _with_classes(
    model: ModelInfo, texts: Sequence[_Text], where: str
) -> tuple[ModelInfo, list[_Text], tuple[str, ...]]:
    indices, names, notes = match_labels([text.label for text in texts], model, where)
    pairs = zip(texts, indices, strict=True)
    known = [text._replace(class_index=index) for text, index in pairs if index is not None]
    return with_class_names(model, names), known, notes


def _require_count(count: int, length: int, split: Split) -> None:
    if count * length > MOST_TOKENS:
        key = "calibration.count" if split.name == "calibration" else "dataset.limit"
        raise BitsweepError(
            f"{count:,} texts of {length} tokens pass the limit of {MOST_TOKENS:,} tokens. Set "
            f"{key} to at most {MOST_TOKENS // length:,}."
        )
