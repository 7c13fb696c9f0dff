"""From labels as the data spells them to the indices of a model's outputs."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from bitsweep.data.class_names import are_placeholders
from bitsweep.results.model import ModelInfo
from bitsweep.support.errors import BitsweepError
from bitsweep.support.tables import shortened

LABEL_TITLES = (
    *("label", "labels", "goldlabel", "class", "target", "category", "sentiment", "intent"),
    *("isduplicate", "quality", "labelid", "classid", "labeltext", "labelname", "classname", "y"),
)
"""Of a table's column of labels, the likeliest first."""
_NUMBER = re.compile(r"[+-]?\d{1,9}(\.\d{1,20})?([eE][+-]?\d{1,2})?")
_TRUTH_VALUES = {"false": 0, "true": 1}
_SHOWN = 6
_FIX = "Give task.classes in the model's file: the labels, in the order of its outputs"


class UnusableLabels(BitsweepError):
    """They cannot be paired with the model's classes."""


class Matched(NamedTuple):
    """An index is None for a label that the model does not know. `names` are the classes'."""

    indices: list[int | None]
    names: tuple[str, ...]
    notes: tuple[str, ...]


def label_key(label: str) -> str:
    """The same in any case, with a full stop, and with spaces, hyphens or underscores."""
    if (number := whole_number(label)) is not None:
        return str(number)
    words = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
    return " ".join(re.split(r"[\s_-]+", words)).strip()


def whole_number(label: str) -> int | None:
    if not _NUMBER.fullmatch(text := label.replace(",", ".").replace("\u2212", "-")):
        return None
    return int(number) if (number := Decimal(text)) == int(number) else None


def match_labels(
    labels: Sequence[str], model: ModelInfo, where: str, are_folders: bool = False
) -> Matched:
    """A label is a class's name or else its index. An empty one is no label."""
    if len(model.class_names) not in (0, model.classes):
        raise UnusableLabels(
            f"The model names {len(model.class_names)} classes, and has {model.classes}. {_FIX}."
        )
    counts, names, notes = Counter(filter(None, labels)), model.class_names, []
    known = _indices(list(counts), names, model.classes or 0)
    is_unnamed = are_placeholders(names) and {*map(label_key, names)}.isdisjoint(
        map(label_key, counts)
    )
    are_names = sum(counts[label] for label in known) * 2 < counts.total() and not _are_numbers(
        counts
    )
    if is_unnamed and (are_names or (are_folders and len(counts) == model.classes)):
        names = _sorted_names(counts, model.classes or 0, where, are_folders)
        known = _indices(list(counts), names, len(names))
        notes.append(f"its classes are taken in sorted order: {_some(names)}")
    elif _are_numbers(counts) and not any(whole_number(name) is not None for name in names):
        _require_counted_from_zero(counts, model.classes or 0, where)
    unknown = [label for label in counts if label not in known]
    if (lost := sum(counts[label] for label in unknown)) * 2 > counts.total():
        classes = _some(names) if names else f"0 to {(model.classes or 0) - 1}"
        raise UnusableLabels(
            f"The model does not know most labels in {where}: {_some(unknown)}. Its classes are "
            f"{classes}. {_FIX}."
        )
    if lost:
        notes.append(f"{lost} inputs are left out, as the model has no class {_some(unknown)}")
    if missing := len(labels) - counts.total():
        notes.append(f"{missing} inputs are left out, as they have no label")
    return Matched([known.get(label) for label in labels], names, tuple(notes))


def match_listed(
    labels: Sequence[str], listed: Sequence[str], model: ModelInfo, where: str, are_folders: bool
) -> Matched:
    """As `match_labels`, for data that has `listed` its classes. Labels may be indices into those.

    A model without names takes the list's. One that knows none of them keeps the indices.
    """
    given = set(labels) - {""}
    by_label = {name: name for name in listed}
    if not given <= by_label.keys():
        numbers = {label: whole_number(label) for label in given}
        indexed: dict[int | None, str] = dict(enumerate(listed))
        by_label = {label: indexed[n] for label, n in numbers.items() if n in indexed}
    elif are_folders:
        # Whatever a list says, ImageFolder numbers folders in sorted order.
        by_label = {}
    if not given <= by_label.keys():
        return match_labels(labels, model, where, are_folders)
    names = [by_label.get(label, "") for label in labels]
    if not {*map(label_key, model.class_names)}.isdisjoint(map(label_key, listed)):
        return match_labels(names, model, where)
    if are_placeholders(model.class_names) and len(listed) == model.classes:
        return match_labels(names, model.model_copy(update={"class_names": tuple(listed)}), where)
    matched = match_labels(labels, model, where, are_folders)
    note = "the model and the data share no class name, so their classes are paired by number"
    return matched if names == labels else matched._replace(notes=(*matched.notes, note))


def _indices(labels: Sequence[str], names: Sequence[str], classes: int) -> dict[str, int]:
    keys = [label_key(name) for name in names]
    uses = Counter(keys)
    by_key = {key: index for index, key in enumerate(keys) if uses[key] == 1}
    # Where the classes are called by numbers, a number is never an index.
    if not any(whole_number(name) is not None for name in names):
        truths = _TRUTH_VALUES if classes == len(_TRUTH_VALUES) else {}
        by_key = truths | {str(index): index for index in range(classes)} | by_key
    exact = {name: index for index, name in enumerate(names)}
    found = {label: exact.get(label, by_key.get(label_key(label))) for label in labels}
    return {label: index for label, index in found.items() if index is not None}


def _are_numbers(counts: Counter[str]) -> bool:
    numbers = sum(count for label, count in counts.items() if whole_number(label) is not None)
    return numbers * 2 > counts.total()


def _sorted_names(
    counts: Counter[str], classes: int, where: str, are_folders: bool
) -> tuple[str, ...]:
    """As torchvision's ImageFolder and scikit-learn's LabelEncoder number them."""
    spellings = {label_key(label): label for label, _ in reversed(counts.most_common())}
    names = sorted(counts if are_folders else spellings.values())
    if len(names) != classes:
        kind = "class folders" if are_folders else "different labels"
        raise UnusableLabels(
            f"{where} has {len(names)} {kind} ({_some(names)}), and the model has {classes} "
            f"classes. {_FIX}."
        )
    numbers = [number for name in names if (number := whole_number(name)) is not None]
    if len(numbers) == classes and numbers != sorted(numbers):
        raise UnusableLabels(
            f"The folders of {where} sort in one order as names ({_some(names)}), and in another "
            f"as numbers. {_FIX}."
        )
    return tuple(names)


def _require_counted_from_zero(counts: Counter[str], classes: int, where: str) -> None:
    numbers = {number for label in counts if (number := whole_number(label)) is not None}
    is_from_one = (min(numbers), max(numbers)) == (1, classes)
    if is_from_one or (len(numbers) == classes and numbers != set(range(classes))):
        raise UnusableLabels(
            f"The labels in {where} are {_some(list(map(str, sorted(numbers))))}, and the "
            f"model's classes are numbered from 0 to {classes - 1}. {_FIX}."
        )


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(repr(shortened(name, 40)) for name in names[:_SHOWN])
    return f"{shown}, ..." if len(names) > _SHOWN else shown
