"""YOLO's label files: a line for each object, in fractions of the image's width and height."""

import math
import re
from pathlib import Path

import numpy as np

from bitsweep.data.annotated.annotated_set import Truth
from bitsweep.support.errors import BitsweepError
from bitsweep.support.text import read_typed_text

_OVERHANG = 0.5
"""A box may reach this far out of its image. Larger numbers are pixels."""


def read_label_file(file: Path | None, size: tuple[int, int], has_keypoints: bool) -> Truth:
    """No file, or an empty one, is an image without objects. A polygon gives the box around it.

    A box that is written twice is one object, as it is for Ultralytics.
    """
    rows = []
    for number, line in enumerate(read_typed_text(file).splitlines() if file else (), 1):
        if fields := _fields(line.partition("#")[0]):
            try:
                rows.append(_row([float(field) for field in fields], has_keypoints))
            except ValueError as error:
                raise BitsweepError(
                    f"{file}, line {number}: {error}. A line is a class number, then a box's "
                    "centre, width and height or a polygon's points, all from 0 to 1."
                ) from error
    table = np.reshape(list(dict.fromkeys(map(tuple, rows))), (-1, 5))
    return Truth(table[:, 1:] * (size * 2), table[:, 0].astype(int), np.zeros(len(table), bool))


def _fields(line: str) -> list[str]:
    """Between spaces or semicolons, a comma is the decimal mark of the tool's language."""
    fields = [field for field in re.split(r"[\s;]+", line) if field]
    if len(fields) >= 5:
        return [field.rstrip(",").replace(",", ".") for field in fields]
    return line.replace(",", " ").split()


def _row(numbers: list[float], has_keypoints: bool) -> list[float]:
    label, *values = numbers[:5] if has_keypoints else numbers
    if not label.is_integer() or label < 0:
        raise ValueError(f"{label:g} is no class number")
    # A fifth number is the confidence of the model that drew the box.
    if len(values) in (4, 5):
        x, y, width, height = values = values[:4]
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(values) >= 6 and len(values) % 2 == 0:
        xs, ys = values[::2], values[1::2]
        corners = [min(xs), min(ys), max(xs), max(ys)]
    else:
        raise ValueError(f"it has {len(numbers)} numbers")
    if wrong := [v for v in values if not math.isfinite(v) or abs(v - 0.5) > 0.5 + _OVERHANG]:
        raise ValueError(f"{wrong[0]:g} is no fraction of the image")
    if corners[2] < corners[0] or corners[3] < corners[1]:
        raise ValueError("its size is negative")
    return [label, *corners]
