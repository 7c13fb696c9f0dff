"""The summary as Markdown and as LaTeX."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bitsweep.report.cells import FIGURES, NAMES, cell, shown_columns
from bitsweep.report.stored import Line

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


def _cells(lines: Sequence[Line]) -> tuple[list[bool], list[list[str]]]:
    """Whether each column holds figures, and the rows under their headings."""
    columns = shown_columns(lines)
    headings = [{**NAMES, **FIGURES}[column] for column in columns]
    rows = [[" ".join(cell(line, column).split()) for column in columns] for line in lines]
    return [column in FIGURES for column in columns], [headings, *rows]


def as_markdown(lines: Sequence[Line]) -> str:
    are_figures, rows = _cells(lines)
    escaped = [[re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text) for text in row] for row in rows]
    escaped.insert(1, ["---:" if is_figure else "---" for is_figure in are_figures])
    return "".join(f"| {' | '.join(row)} |\n" for row in escaped)


def as_latex(lines: Sequence[Line]) -> str:
    def escaped(text: str) -> str:
        return "".join(_LATEX.get(c, "\\" + c if c in "&%$#_{}" else c) for c in text)

    are_figures, rows = _cells(lines)
    heading, *body = (" & ".join(map(escaped, row)) + r" \\" for row in rows)
    alignment = "".join("r" if is_figure else "l" for is_figure in are_figures)
    parts = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", heading, r"\hline", *body, r"\hline"]
    return "\n".join([*parts, r"\end{tabular}", ""])
