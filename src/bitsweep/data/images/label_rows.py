"""The rows of a list or table that names images, as people type it or spreadsheets save it."""

import csv
import re
import unicodedata
from collections.abc import Container, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

from bitsweep.data.images.classes import WNID
from bitsweep.data.images.image_set import Entry
from bitsweep.data.images.listing import IMAGES, text_of
from bitsweep.support.errors import BitsweepError

BLANK = ",;|\"' \t\x1a"
_NUMBER = r"[+-]?\d{1,18}(?:\.0+)?|\d(?:\.\d{1,18})?[eE]\+?0?\d"
"""A whole number, or one as `numpy.savetxt` and spreadsheets write it with an exponent."""
_LINE = re.compile(rf"""["']?(.+?)["']?[\s,;|]+["']?({_NUMBER})["']?[\s,;|]*""")
_SUFFIX = rf"(?<=\S)({'|'.join(map(re.escape, IMAGES))})\b"
_NAMES_AN_IMAGE = re.compile(_SUFFIX, re.IGNORECASE)
_EXTRA_COLUMN = re.compile(_SUFFIX + r"""["']?[\s,;|]+\S""", re.IGNORECASE)
_LABEL_COLUMN = re.compile(
    r"(label|class|target|category|wnid|synset)s?([ _-]?(id|idx|index|number))?", re.IGNORECASE
)
_LONGEST_LINE = 10_000


class Row(NamedTuple):
    """`label` is a number or a wnid, "" if the row is a name alone, or None if it is neither."""

    where: str
    line: str
    name: str
    label: str | None


class _Columns(NamedTuple):
    separator: str
    name: int
    label: int


def key_of(name: str) -> str:
    """The same for an image and for any way to write its name."""
    return folded(Entry(name).identity)


def folded(name: str) -> str:
    # Under an ASCII locale, a file's name comes with its UTF-8 bytes escaped.
    whole = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFKC", whole).lower()


def lines_of(file: Entry) -> Iterator[tuple[str, str]]:
    """Each line that says something, after where it stands."""
    return ((where, _bare(line)) for where, line in _whole_lines(file))


def rows_in(file: Entry, keys: Container[str]) -> list[Row]:
    """Without titles, headers and totals. `keys` are those of the images that are present."""
    lines = list(_whole_lines(file))
    has_suffixes = any(_NAMES_AN_IMAGE.search(line) for _, line in lines)
    rows: list[Row] = []
    above: list[str] = []
    columns = None
    for where, line in lines:
        row = _plain_row(where, line)
        if not rows and above:
            columns = _columns(where, above, line, keys)
        if columns:
            cells = _cells(line, columns.separator) + [""] * max(columns.name, columns.label)
            row = Row(where, line, as_path(cells[columns.name]), _label(cells[columns.label]))
        if has_suffixes:
            looks_like_data = bool(_NAMES_AN_IMAGE.search(line))
        else:
            looks_like_data = bool(rows or (row.label and " " not in row.name))
        if looks_like_data or key_of(row.name) in keys:
            rows.append(row)
        else:
            above.append(line)
    return rows


def _whole_lines(file: Entry) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(text_of(file).splitlines(), 1):
        if (bare := _bare(line)) and not bare.startswith("#"):
            yield f"{file.name}, line {number}", line[:_LONGEST_LINE]


def _bare(text: str) -> str:
    return text.strip().strip(BLANK)


def as_path(text: str) -> str:
    return text.strip().replace("\\", "/").removeprefix("./")


def _plain_row(where: str, line: str) -> Row:
    line = _bare(line)
    match = _LINE.fullmatch(line)
    # A name that goes on after its suffix has swallowed another column.
    if match and not _EXTRA_COLUMN.search(match[1]):
        return Row(where, line, as_path(match[1]), _label(match[2]))
    return Row(where, line, as_path(line), None if _EXTRA_COLUMN.search(line) else "")


def _label(cell: str) -> str | None:
    if re.fullmatch(_NUMBER, text := cell.replace(",", ".")):
        number = Decimal(text)
        return str(int(number)) if number == int(number) else None
    return cell if WNID.fullmatch(cell) else None if cell else ""


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip().strip("'\x1a") for cell in cells]


def _columns(where: str, above: Sequence[str], line: str, keys: Container[str]) -> _Columns | None:
    """Where the first row keeps its name and its label, if a header above it says so."""
    for header, separator in ((each, mark) for each in above[:-4:-1] for mark in "\t;,|"):
        titles, cells = _cells(header, separator), _cells(line, separator)
        labels = [i for i, each in enumerate(titles[: len(cells)]) if _LABEL_COLUMN.fullmatch(each)]
        labels = [i for i in labels if _label(cells[i])] or labels[:1]
        others = [i for i in range(len(cells)) if i not in labels]
        names = [i for i in others if _NAMES_AN_IMAGE.search(cells[i])]
        # A running number may come first, and may be some image's name too.
        names = names or [i for i in reversed(others) if key_of(as_path(cells[i])) in keys]
        labels = [i for i in labels if WNID.fullmatch(cells[i])][:1] or labels
        if names and len(labels) > 1:
            raise BitsweepError(
                f"{where}: both {titles[labels[0]]!r} and {titles[labels[1]]!r} could be the "
                "class index. Remove or rename one of these columns."
            )
        if names and labels:
            return _Columns(separator, names[0], labels[0])
    return None
