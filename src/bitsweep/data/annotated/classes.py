"""Which of a detector's classes each category of a data set is."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from bitsweep.support.errors import BitsweepError

_UNUSED = "N/A"
_NO_OBJECT = ("na", "background", "noobject")
_PLACEHOLDER = re.compile(r"(label|class)?\d+")
_SAME = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "hairdryer": "hairdrier",
}
"""Darknet's list, which many COCO models carry, has Pascal VOC's words."""


def class_names(
    categories: Mapping[int, str], own: Sequence[str], count: int | None
) -> tuple[tuple[str, ...], str | None]:
    """Of a model with `count` classes, and a note on what was assumed for lack of its `own`."""
    if not categories or not all(_PLACEHOLDER.fullmatch(_key(name)) for name in own):
        return tuple(own), None
    names = tuple(categories.values())
    if count is None:
        fix = "task.classes or task.class_count says otherwise"
        return names, f"class 0 is taken as {names[0]!r}, and so on in the data's order: {fix}"
    coco = _coco()
    is_coco = 2 * len({*map(_key, names)} & {*map(_key, coco.values())}) > len(names)
    if is_coco and count in (90, 91, 92):
        first = int(count == 90)
        return tuple(coco.get(first + number, _UNUSED) for number in range(count)), None
    if count == len(names):
        return names, None
    if is_coco and count in (80, 81):
        return (_UNUSED,) * (count - 80) + tuple(coco.values()), None
    if count == max(categories) + 1 or list(categories) == list(range(len(names))):
        # Roboflow's ids begin with a category that only groups the others.
        note = (
            f"the model has {count} classes and the data {len(names)}, so they are paired by number"
        )
        return tuple(categories.get(number, _UNUSED) for number in range(count)), note
    raise BitsweepError(
        f"The model has {count} classes and the data {len(names)}, so they cannot be paired in "
        "order. Name the model's in task.classes."
    )


def class_numbers(categories: Mapping[int, str], names: Sequence[str]) -> dict[int, int]:
    """By category. One that the model does not know is missing."""
    if tuple(categories.values()) == tuple(names):
        return {category: number for number, category in enumerate(categories)}
    numbers = {_key(name): number for number, name in enumerate(names) if is_object(name)}
    return {id: numbers[_key(name)] for id, name in categories.items() if _key(name) in numbers}


def is_object(name: str) -> bool:
    return _key(name) not in _NO_OBJECT


def _key(name: str) -> str:
    key = re.sub(r"[\s_/-]", "", name.casefold())
    return _SAME.get(key, key)


@cache
def _coco() -> dict[int, str]:
    """Its 80 classes, by ids from 1 to 90."""
    lines = Path(__file__).with_name("coco_classes.txt").read_text("utf-8").splitlines()
    return {int(id): name for id, name in (line.split(" ", 1) for line in lines)}
