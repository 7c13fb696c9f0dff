"""The header and rows of a CSV or TSV, as programs write it and spreadsheets save it."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from bitsweep.support.errors import BitsweepError

_SEPARATORS = "\t,;|"
_SAMPLED_LINES, _ROWS_ABOVE_HEADER = 200, 30
_NEARLY_ALL = 0.9
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


class Row(NamedTuple):
    number: int
    cells: list[str]


class Table(NamedTuple):
    """`header` is empty if it has none. Every row has the same number of cells."""

    header: list[str]
    rows: list[Row]


def title_key(title: str) -> str:
    """The same for any way to write a column's title."""
    return re.sub(r"[\W_]", "", title.casefold())


def split_lines(text: str) -> list[str]:
    """Unlike `splitlines`, it leaves a form feed or a Unicode separator inside its text."""
    return re.split(r"\r*\n|\r", text.lstrip("\ufeff").rstrip("\x1a\x00"))


def parse_table(
    text: str, where: str, is_title: Callable[[str], bool], strict: bool = True
) -> Table:
    """The header is the row with the most cells that pass `is_title`. Rows above it are skipped.

    Unless it is `strict`, every other line is a row, of any width and with any quotes. That is for
    a caller that checks each cell that it uses.
    """
    lines = split_lines(text)
    separator = _separator(lines[:_SAMPLED_LINES], is_title)
    above = _header(_sample(lines[:_SAMPLED_LINES], separator), is_title)
    if not strict:
        return _ragged_table(_sample(lines, separator), above)
    first = above.number if above else 1
    try:
        rows = _rows(lines[first - 1 :], separator, first)
    except _BadQuotes as error:
        raise BitsweepError(
            f"{where}, line {error.args[0]}: a quoted cell is not closed properly, or is too long "
            f"({error.args[1]}). Double each quote inside a quoted cell."
        ) from error
    header = _trimmed(rows[0].cells) if above else []
    rows = [row for row in rows if not header or _trimmed(row.cells) != header]
    widths = Counter(len(_trimmed(row.cells)) for row in rows)
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    # A column without a title has its empty cell in the header.
    width = max(len(header), min(usual, len(above.cells))) if above else usual
    for number, cells in rows:
        if any(cells[width:]):
            raise BitsweepError(
                f"{where}, line {number} has {len(_trimmed(cells))} cells, and the table "
                f"{width} columns. Put quotes around a text that holds a {separator!r}."
            )
        cells[:] = (cells + [""] * width)[:width]
    return Table(header and header + [""] * (width - len(header)), rows)


def _ragged_table(rows: Sequence[Row], header: Row | None) -> Table:
    """Cells beyond the header's are dropped, and so are single quotes around a cell."""
    width = len(header.cells) if header else 0

    def fitted(cells: list[str]) -> list[str]:
        return [cell.strip("'") for cell in (cells + [""] * width)[:width]]

    others = [Row(row.number, fitted(row.cells)) for row in rows if row != header]
    return Table(fitted(header.cells) if header else [], others)


class _BadQuotes(Exception):
    """Its arguments are the line and the cause."""


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


def _separator(lines: Sequence[str], is_title: Callable[[str], bool]) -> str:
    """A table of one column gets the tab, so that its texts keep their commas."""
    ranks = {}
    for separator in _SEPARATORS:
        rows = _sample(lines, separator)
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        share = max(widths.values(), default=0) / max(len(rows), 1)
        if separator == "\t" and share > _NEARLY_ALL:
            return separator
        header = _header(rows, is_title)
        if header and len(header.cells) > 1:
            ranks[separator] = 1 + share
        elif share > (_NEARLY_ALL if header else 0.5):
            ranks[separator] = share
    return max(ranks, key=ranks.__getitem__, default="\t")


def _sample(lines: Sequence[str], separator: str) -> list[Row]:
    """Line by line, so that one stray quote spoils one row."""
    most = csv.field_size_limit()
    cells = (next(_reader([line[:most]], separator, strict=False), []) for line in lines)
    return _filled(enumerate(cells, 1))


def _header(rows: Sequence[Row], is_title: Callable[[str], bool]) -> Row | None:
    def titles(row: Row) -> int:
        others = [other for other in rows if other.cells != row.cells]
        # A word that recurs in its column is a label, even if it could be a title.
        return sum(
            is_title(cell) and not any(other.cells[i : i + 1] == [cell] for other in others)
            for i, cell in enumerate(row.cells)
        )

    ranked = {row.number: (titles(row), len(row.cells)) for row in rows[:_ROWS_ABOVE_HEADER]}
    candidates = [row for row in rows[:_ROWS_ABOVE_HEADER] if ranked[row.number][0]]
    return max(candidates, key=lambda row: ranked[row.number], default=None)


def _rows(lines: Sequence[str], separator: str, first: int) -> list[Row]:
    if separator != "\t":
        return _filled(_unquoted(lines, separator, first))
    # Most TSV files quote nothing, and a text may then begin with a quote that it never closes.
    plain = _filled(enumerate((line.split("\t") for line in lines), first))
    is_regular = len({len(row.cells) for row in plain}) == 1
    if is_regular and not _is_written_with_quotes(plain):
        return plain
    try:
        quoted = _filled(_unquoted(lines, separator, first))
    except _BadQuotes:
        return plain
    has_swallowed_rows = any("\t" in cell and "\n" in cell for row in quoted for cell in row.cells)
    return plain if has_swallowed_rows else quoted


def _is_written_with_quotes(rows: Sequence[Row]) -> bool:
    """A writer that quotes leaves no bare quote, and doubles some or quotes whole columns."""
    marked = [cell for row in rows for cell in row.cells if '"' in cell]
    if not all(map(_QUOTED.fullmatch, marked)):
        return False
    return len(marked) >= len(rows) - 1 or any('""' in cell[1:-1] for cell in marked)


def _unquoted(lines: Sequence[str], separator: str, first: int) -> Iterator[tuple[int, list[str]]]:
    reader, number = _reader([f"{line}\n" for line in lines], separator, strict=True), first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num  # type: ignore[attr-defined]
    except csv.Error as error:
        raise _BadQuotes(number, error) from error


def _reader(lines: Sequence[str], separator: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _filled(rows: Iterator[tuple[int, list[str]]]) -> list[Row]:
    stripped = (Row(number, [cell.strip() for cell in cells]) for number, cells in rows)
    return [row for row in stripped if any(row.cells)]
