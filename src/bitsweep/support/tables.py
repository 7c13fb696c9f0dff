"""Tables as CSV files and as text. Every cell stays text, whatever it holds."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Literal

from tabulate import tabulate

from bitsweep.support.files import write_text

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_MARKDOWN_MARKS = re.compile(r"[\\`*_\[\]<>|&~$]")
_LATEX_MARKS = str.maketrans({"|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"})
"""Those that tabulate leaves. At the start of a row, LaTeX would take them for arguments."""
Rows = Iterable[Iterable[object]]


def write_table(path: Path, columns: Sequence[str], rows: Rows) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(csv_cell, row) for row in (columns, *rows))
    write_text(path, text.getvalue())


def csv_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def format_table(
    headings: Sequence[str],
    rows: Rows,
    style: Literal["plain", "simple", "pipe", "latex"] = "plain",
    figures: Collection[str] = (),
) -> str:
    """`pipe` is Markdown. The columns whose headings are among `figures` are set flush right."""

    def text(value: object) -> str:
        line = " ".join(str("" if value is None else value).split())
        return _MARKDOWN_MARKS.sub(r"\\\g<0>", line) if style == "pipe" else line

    cells = [list(map(text, row)) for row in rows]
    sides = ["right" if heading in figures else "left" for heading in headings] if cells else None
    table = tabulate(cells, headings, style, colalign=sides, disable_numparse=True)
    return table.translate(_LATEX_MARKS) if style == "latex" else table


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
