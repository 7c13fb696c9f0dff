"""Which rows show the inputs on which they differ most from the float model."""

import zlib
from collections.abc import Sequence

from bitsweep.report.answer import Answer
from bitsweep.results.summary import Line

_ROWS_A_MODEL, _MOST_ROWS = 2, 12
"""Each has several pictures."""


def rows_with_examples(answers: Sequence[Answer]) -> list[Line]:
    """The precisions that an answer is about come first."""
    shown = []
    for model in dict.fromkeys(each.group.model for each in answers):
        own = [each for each in answers if each.group.model == model]
        named = [line for each in own for line in (each.best, each.cure and each.cure.line) if line]
        lines = [line for each in own for line in each.group.lines]
        having = {line.precision: line for line in reversed(lines) if line.examples}
        order = dict.fromkeys(line.precision for line in (*named, *lines))
        shown += [having[name] for name in order if name in having][:_ROWS_A_MODEL]
    return shown[:_MOST_ROWS]


def hue_of(name: str) -> int:
    """A class has the same colour in every picture."""
    return zlib.crc32(name.encode(errors="replace")) % 360
