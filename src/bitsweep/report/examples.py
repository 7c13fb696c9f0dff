"""Which rows show the inputs on which they differ most from the float model."""

import zlib
from collections.abc import Sequence

from bitsweep.report.answer import Answer
from bitsweep.results.summary import SummaryRow

_ROWS_A_MODEL, _MOST_ROWS = 2, 12
"""Each has several pictures."""


def rows_with_examples(answers: Sequence[Answer]) -> list[SummaryRow]:
    """The precisions that an answer is about come first."""
    shown = []
    for model in dict.fromkeys(answer.group.model for answer in answers):
        of_model = [answer for answer in answers if answer.group.model == model]
        named = [
            row
            for answer in of_model
            for row in (answer.best, answer.remedy and answer.remedy.row)
            if row
        ]
        rows = [row for answer in of_model for row in answer.group.rows]
        having = {row.precision: row for row in reversed(rows) if row.examples}
        order = dict.fromkeys(row.precision for row in (*named, *rows))
        shown += [having[name] for name in order if name in having][:_ROWS_A_MODEL]
    return shown[:_MOST_ROWS]


def hue_of(name: str) -> int:
    """A class has the same colour in every picture."""
    return zlib.crc32(name.encode(errors="replace")) % 360
