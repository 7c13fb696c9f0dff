"""Tables in the terminal. Every cell is text, whatever it holds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def print_rows(headings: Sequence[str], rows: Iterable[Sequence[object]], widest: int = 60) -> None:
    """Only the last column is never cut short."""
    table = [["" if cell is None else str(cell) for cell in row] for row in (headings, *rows)]
    widths = [min(max(map(len, column)), widest) for column in zip(*table, strict=True)]
    for *cells, last in table:
        fitted = (
            c.ljust(w) if len(c) <= w else c[: w - 1] + "…"
            for c, w in zip(cells, widths, strict=False)
        )
        print("  ".join([*fitted, last]).rstrip())
