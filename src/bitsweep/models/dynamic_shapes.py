"""Dynamic dimensions: the sizes in `shapes` that are ranges, such as 1..512."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, TypeAdapter

from bitsweep.results.decoder import LENGTH_AXIS
from bitsweep.results.model import BATCH_AXIS, SizeRange
from bitsweep.results.preprocessing import Preprocessing
from bitsweep.support.errors import BitsweepError
from bitsweep.support.settings import Whole

_OPTIMAL_LENGTH = 128
_RANGE = ".."
_WHOLE: TypeAdapter[int] = TypeAdapter(Whole)


def _ends(text: str) -> tuple[int, int]:
    low, high = map(int, text.split(_RANGE))
    return low, high


def _size(given: object) -> int | str:
    if not (isinstance(given, str) and _RANGE in given):
        return _WHOLE.validate_python(given)
    is_range = re.fullmatch(r" *[0-9]{1,10} *\.\. *[0-9]{1,10} *", given)
    low, high = _ends(given) if is_range else (0, 0)
    if not 0 < low <= high:
        raise ValueError("write a range as LOW..HIGH, from 1 up, such as 1..512")
    return f"{low}{_RANGE}{high}" if low < high else low


Size = Annotated[int | str, BeforeValidator(_size)]
GivenShapes = Mapping[str, Sequence[int | str]]


def largest(shapes: GivenShapes) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(_ends(size)[1] if isinstance(size, str) else size for size in shape)
        for name, shape in shapes.items()
    }


@dataclass
class DynamicShapes:
    """In `named`, each range is the name of its entry in `ranges`. Equal ranges are one size."""

    named: dict[str, list[int | str]]
    ranges: dict[str, SizeRange]

    @staticmethod
    def of(shapes: GivenShapes, has_batch: bool = True) -> "DynamicShapes":
        lengths: dict[str, str] = {}
        found = DynamicShapes({name: list(shape) for name, shape in shapes.items()}, {})
        for shape in found.named.values():
            for axis, size in enumerate(shape):
                if isinstance(size, int):
                    continue
                (low, high), is_batch = _ends(size), has_batch and axis == 0
                number = str(len(lengths) or "")
                name = BATCH_AXIS if is_batch else lengths.setdefault(size, LENGTH_AXIS + number)
                optimal = low if is_batch else min(max(_OPTIMAL_LENGTH, low), high)
                limits = SizeRange(low=low, high=high, usual=optimal)
                if found.ranges.setdefault(name, limits) != limits:
                    raise BitsweepError(
                        "shapes gives two ranges for the batch. Make them the same."
                    )
                shape[axis] = name
        return found

    def optimal(self, shape: Sequence[int | str | None]) -> tuple[int, ...]:
        """With a batch of one, where that is dynamic."""

        def number(size: int | str | None) -> int:
            if isinstance(size, int):
                return size
            return 1 if size is None or size == BATCH_AXIS else self.ranges[size].usual

        return tuple(map(number, shape))

    def axes(self, name: str) -> dict[int, str]:
        """Those of an input that are dynamic, other than the batch."""
        sizes = enumerate(self.named.get(name, ()))
        return {axis: size for axis, size in sizes if isinstance(size, str) and size != BATCH_AXIS}


def image_shape(name: str, declared: list[int | None], preprocessing: Preprocessing) -> GivenShapes:
    """The shape that preprocessing.size asks of an image input."""
    if not preprocessing.size:
        return {}
    batch, first, _, last = declared if len(declared) == 4 else [None] * 4
    layout = preprocessing.layout
    is_last = layout == "nhwc" or (not layout and last in (1, 3) and first not in (1, 3))
    sizes = (*preprocessing.size, last or 3) if is_last else (first or 3, *preprocessing.size)
    return {name: (batch or 1, *sizes)}
