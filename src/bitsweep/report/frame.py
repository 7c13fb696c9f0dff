"""A summary as a pandas frame."""

from __future__ import annotations

import os
from pathlib import Path

import pandas

from bitsweep.report.stored import read_summary
from bitsweep.report.summary import COLUMNS, TEXT_COLUMNS


def as_frame(folder: str | os.PathLike[str]) -> pandas.DataFrame:
    frame = pandas.DataFrame(read_summary(Path(folder)).lines, columns=list(COLUMNS))
    numbers = [column for column in COLUMNS if column not in (*TEXT_COLUMNS, "batch")]
    return frame.astype(dict.fromkeys(numbers, float))
