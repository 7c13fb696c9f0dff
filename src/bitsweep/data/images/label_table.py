"""A list or table of images and their labels, as people type it or spreadsheets save it."""

import re
import unicodedata
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from bitsweep.data.delimited import Row, parse_table, split_lines
from bitsweep.data.images.image_set import Entry
from bitsweep.data.images.listing import IMAGES, text_of

BLANK = ",;|\"' \t\x1a"
NUMBER = r"[+-]?\d{1,18}(?:\.0+)?|\d(?:\.\d{1,18})?[eE]\+?0?\d"
"""A whole number, or one as `numpy.savetxt` and spreadsheets write it with an exponent."""
SUFFIX = re.compile(rf"(?<=\S)(?:{'|'.join(map(re.escape, IMAGES))})\b", re.IGNORECASE)
_GAP = r"""["']?[\s,;|]+["']?"""
_BETWEEN_QUOTES = re.compile(r"""["'][\s,;|]+["']""")
_AFTER_SUFFIX = re.compile(rf"(.+?{SUFFIX.pattern}){_GAP}(.+)", re.IGNORECASE)
_BEFORE_NUMBER = re.compile(rf"(.+?){_GAP}({NUMBER})")
_AFTER_WORD = re.compile(rf"""(\S*[^\s"']){_GAP}(.+)""")
_LONGEST_LINE = 10_000


class LabelRow(NamedTuple):
    """`label` is empty if the row has none."""

    where: str
    line: str
    name: str
    label: str


class LabelTable:
    """The caller chooses the column of labels, as ImageNet's and a user's have other titles.

    `keys` are those of the images that are present. `is_title` and `strict` are `parse_table`'s.
    """

    def __init__(
        self, file: Entry, keys: Container[str], is_title: Callable[[str], bool], strict: bool
    ) -> None:
        text = text_of(file)
        self._file, self._keys, self._lines = file, keys, split_lines(text)
        if not strict:
            text = "\n".join(line if _has_content(line) else "" for line in self._lines)
        self.header, self.rows = parse_table(text, file.name, is_title, strict)

    def where(self, row: Row) -> str:
        return f"{self._file.name}, line {row.number}"

    def is_present(self, name: str) -> bool:
        return key_of(as_path(name)) in self._keys

    def names_an_image(self, name: str) -> bool:
        return has_suffix(name) or self.is_present(name)

    def name_column(self, candidates: Iterable[int]) -> int | None:
        """The column that names most images. Of equal ones, it is the first."""

        def rank(column: int) -> tuple[int, int, int]:
            cells = [row.cells[column] for row in self.rows]
            # A running number may be some image's name too, so a suffix counts for more.
            present = sum(1 + has_suffix(cell) for cell in cells if self.is_present(cell))
            return present, any(map(has_suffix, cells)), len(set(cells))

        ranks = {column: rank(column) for column in candidates}
        best = max(ranks, key=ranks.__getitem__, default=None)
        return best if best is not None and any(ranks[best][:2]) else None

    def first_listed(self) -> Row | None:
        """The first row that names an image, whichever separator it has."""
        for row in self.rows:
            if any(map(self.names_an_image, [*row.cells, self._split(self._line(row))[0]])):
                return row
        return None

    def split_by_lines(self) -> None:
        """Makes two columns of a list. Each line may have another separator, such as a space."""
        self.header = []
        self.rows = [Row(row.number, list(self._split(self._line(row)))) for row in self.rows]

    def label_rows(self, name: int, label: int) -> list[LabelRow]:
        """`name` and `label` are columns."""
        return [
            LabelRow(self.where(row), self._line(row), as_path(row.cells[name]), row.cells[label])
            for row in self.rows
        ]

    def _line(self, row: Row) -> str:
        return _bare(self._lines[row.number - 1][:_LONGEST_LINE])

    def _split(self, line: str) -> tuple[str, str]:
        """Names and labels may both hold spaces, so the images that are present decide."""
        if has_suffix(line) and not _BETWEEN_QUOTES.search(line):
            return line, ""
        for pattern in (_AFTER_SUFFIX, _BEFORE_NUMBER, _AFTER_WORD):
            match = pattern.fullmatch(line)
            if match and self.names_an_image(match[1]):
                return match[1], match[2]
        match = _AFTER_WORD.fullmatch(line)
        if not match or not self.is_present(match[2]):
            match = _BEFORE_NUMBER.fullmatch(line)
        return (match[1], match[2]) if match else (line, "")


def has_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGES)


def as_path(text: str) -> str:
    return text.strip().replace("\\", "/").removeprefix("./")


def key_of(name: str) -> str:
    """The same for an image and for any way to write its name."""
    return folded(Entry(name).identity)


def folded(name: str) -> str:
    # Under an ASCII locale, a file's name comes with its UTF-8 bytes escaped.
    whole = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFKC", whole).lower()


def lines_of(file: Entry) -> Iterator[tuple[str, str]]:
    """Each line that is neither blank nor a comment, after where it stands."""
    for number, line in enumerate(split_lines(text_of(file)), 1):
        if _has_content(line):
            yield f"{file.name}, line {number}", _bare(line[:_LONGEST_LINE])


def _has_content(line: str) -> bool:
    return _bare(line)[:1] not in ("", "#")


def _bare(text: str) -> str:
    return text.strip().strip(BLANK)
