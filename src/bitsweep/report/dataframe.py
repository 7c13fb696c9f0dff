"""A summary as a pandas frame."""

import os
from pathlib import Path

import pandas

from bitsweep.report.history import read_summary
from bitsweep.report.summary import TEXT_COLUMNS, columns


def as_dataframe(folder: str | os.PathLike[str]) -> pandas.DataFrame:
    names, rows = columns(), read_summary(Path(folder)).rows
    frame = pandas.DataFrame([list(map(row.get, names)) for row in rows], columns=names)
    numbers = [column for column in names if column not in (*TEXT_COLUMNS, "batch")]
    return frame.astype(dict.fromkeys(numbers, float))
