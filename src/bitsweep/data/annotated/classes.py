"""Which of a model's classes each category of a data set is."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from bitsweep.data.annotated.annotated_set import AnnotatedSet
from bitsweep.data.class_names import are_placeholders
from bitsweep.support.errors import BitsweepError

_UNUSED = "N/A"
_NO_OBJECT = ("background", "noobject")
_SAME = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "hairdryer": "hairdrier",
}
"""Darknet's list, which many COCO models carry, has Pascal VOC's words."""


def class_names(
    data: AnnotatedSet, named: Sequence[str], count: int | None
) -> tuple[tuple[str, ...], str | None]:
    """The names of a model's `count` classes, and a note if they were assumed from the data.

    A model keeps what it has `named`, unless those names only count its outputs.
    """
    categories = data.categories
    if not categories or not are_placeholders(named) or class_numbers(categories, named):
        return tuple(named), None
    names = tuple(categories.values())
    if count is None:
        names = names[1:] if data.first_is_supercategory else names
        fix = "task.classes or task.class_count says otherwise"
        return names, f"class 0 is taken as {names[0]!r}, and so on in the data's order: {fix}"
    coco = _coco()
    is_coco = 2 * len({*map(_key, names)} & {*map(_key, coco.values())}) > len(names)
    if is_coco and count in (90, 91, 92):
        first = int(count == 90)
        return tuple(coco.get(first + number, _UNUSED) for number in range(count)), None
    if count == len(names):
        note = "the model's names only count its classes, which are taken in the data's order"
        return names, note if named else None
    if is_coco and count in (80, 81):
        return (_UNUSED,) * (count - 80) + tuple(coco.values()), None
    counts = f"the model has {count} classes and the data {len(names)}"
    if count == len(names) - 1 and (data.first_is_supercategory or data.first_is_unused()):
        return names[1:], f"{counts}, whose first, {names[0]!r}, only groups the others"
    if count == max(categories) + 1 or list(categories) == list(range(len(names))):
        names = tuple(categories.get(number, _UNUSED) for number in range(count))
        return names, f"{counts}, so they are paired by number"
    raise BitsweepError(
        f"The model has {count} classes and the data {len(names)}, so they cannot be paired in "
        "order. Name the model's in task.classes."
    )


def class_numbers(categories: Mapping[int, str], names: Sequence[str]) -> dict[int, int]:
    """The model's class for each category of objects. One that the model lacks is missing."""
    if tuple(categories.values()) == tuple(names):
        return {category: number for number, category in enumerate(categories)}
    objects = {category: name for category, name in categories.items() if is_object(name)}
    return same_names(objects, names)


def same_names(categories: Mapping[int, str], names: Sequence[str]) -> dict[int, int]:
    """Where each category's name is among `names`. Its exact spelling wins, as 'a' is not 'A'."""
    exact = {name: number for number, name in enumerate(names)}
    taken = set(categories.values())
    alike = {_key(name): number for name, number in exact.items() if name not in taken}
    found = {
        category: exact.get(name, alike.get(_key(name))) for category, name in categories.items()
    }
    return {category: number for category, number in found.items() if number is not None}


def is_object(name: str) -> bool:
    return name.upper() != _UNUSED and _key(name) not in _NO_OBJECT


def _key(name: str) -> str:
    # In a number, a sign or a slash is no spelling: -1 is not 1.
    if not any(map(str.isalpha, name)):
        return name
    key = re.sub(r"[\s_/-]", "", name.casefold())
    return _SAME.get(key, key)


@cache
def _coco() -> dict[int, str]:
    """Its 80 classes, by ids from 1 to 90."""
    lines = Path(__file__).with_name("coco_classes.txt").read_text("utf-8").splitlines()
    return {int(id): name for id, name in (line.split(" ", 1) for line in lines)}
