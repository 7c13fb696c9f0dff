"""Images with a file that labels them: Caffe's val.txt, Kaggle's table or the devkit."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import chain, dropwhile

from bitsweep.data.images.classes import WNID, index_of, require_index
from bitsweep.data.images.image_set import Entry, ImageSet, left_out
from bitsweep.data.images.label_table import (
    BLANK,
    NUMBER,
    SUFFIX,
    LabelRow,
    LabelTable,
    folded,
    has_suffix,
    key_of,
    lines_of,
)
from bitsweep.data.images.listing import Listing
from bitsweep.data.images.storage import read_bytes
from bitsweep.support.errors import BitsweepError

LISTS = ("val.txt", "val_map.txt")
TABLES = ("val.csv", "val.tsv", "validation.csv", "validation.tsv")
_UNUSABLE = "?"
_LABEL_TITLE = re.compile(
    r"'?(label|class|target|category|wnid|synset)s?([ _-]?(id|idx|index|number))?'?", re.IGNORECASE
)


def read_listed(listing: Listing) -> ImageSet | None:
    """None also for a list of paths alone."""
    if not (file := listing.named(*LISTS)):
        return None
    rows = _rows(listing, file)
    return None if _are_paths(rows) else joined(listing, file, _labels(rows))


def read_table(listing: Listing) -> ImageSet | None:
    """None also for a table without class indices, which may hold anything."""
    if not (file := listing.named(*TABLES)):
        return None
    rows = _rows(listing, file)
    return joined(listing, file, _labels(rows)) if any(map(_has_class, rows)) else None


def read_paths(listing: Listing) -> tuple[Entry, ImageSet] | None:
    """A list of paths alone, and the images that it chooses."""
    if not (file := listing.named(*LISTS)) or not _are_paths(rows := _rows(listing, file)):
        return None
    names = [Entry(row.name) for row in rows]
    return file, joined(listing, file, names, f"images are not in {file.base_name}")


def count_named(listing: Listing, file: Entry) -> int:
    """How many of the images the file names."""
    keys = {key_of(row.name) for row in _rows(listing, file)}
    return sum(key_of(image.name) in keys for image in listing.images)


def read_kaggle(listing: Listing) -> ImageSet | None:
    if not (file := listing.named("loc_val_solution.csv")):
        return None
    labels: list[Entry] = []
    for where, line in lines_of(file):
        words = re.split(rf"[\s{BLANK}]+", line)
        wnid = next(filter(WNID.fullmatch, words), None)
        names = [Entry(word) for word in words if word != wnid and not word.isdigit()]
        named = next((entry for entry in names if entry.validation_number), None)
        if wnid and names:
            labels.append((named or names[0]).labelled(index_of(wnid, where)))
        elif wnid or named:
            raise BitsweepError(f"{where}: expected an image's id and a wnid, not {line[:80]!r}.")
    return joined(listing, file, labels)


def read_devkit(listing: Listing) -> ImageSet | None:
    if not (file := listing.named("ilsvrc2012_validation_ground_truth.txt")):
        return None
    wnids = _devkit_wnids(listing, file)
    labels: list[Entry] = []
    for where, line in lines_of(file):
        if line not in wnids:
            if not labels and not line[0].isdigit():
                continue
            raise BitsweepError(f"{where}: expected an id from 1 to 1000, not {line[:80]!r}.")
        number, label = len(labels) + 1, index_of(wnids[line], where)
        require_index(label, f"image {number}", number, where)
        labels.append(Entry(f"ILSVRC2012_val_{number:08}", label))
    return joined(listing, file, labels)


def _devkit_wnids(listing: Listing, ground_truth: Entry) -> dict[str, str]:
    from scipy.io import loadmat

    if not (meta := listing.named("meta.mat")):
        raise BitsweepError(f"{ground_truth.name} needs the devkit's meta.mat beside it.")
    try:
        synsets = loadmat(io.BytesIO(read_bytes(meta)), squeeze_me=True)["synsets"]
        return {str(int(synset[0])): str(synset[1]) for synset in synsets if synset[4] == 0}
    except Exception as error:
        raise BitsweepError(f"{meta.name} is not the devkit's. Fetch it again.") from error


@lru_cache(1)
def _rows(listing: Listing, file: Entry) -> list[LabelRow]:
    """Without titles and totals. A label is a class index, a wnid, empty, or else unusable."""
    keys = {key_of(image.name) for image in listing.images}
    table = LabelTable(file, keys, lambda cell: bool(_LABEL_TITLE.fullmatch(cell)), strict=False)
    columns = _columns(table)
    if not columns:
        table.split_by_lines()
    rows = table.label_rows(*columns or (0, 1))
    rows = [row._replace(label=_checked_label(row.label, bool(columns))) for row in rows]
    if any(SUFFIX.search(row.line) for row in rows):
        return [row for row in rows if SUFFIX.search(row.line) or table.is_present(row.name)]

    def is_title(row: LabelRow) -> bool:
        return not table.is_present(row.name) and (" " in row.name or not _has_class(row))

    return list(dropwhile(is_title, rows))


def _columns(table: LabelTable) -> tuple[int, int] | None:
    """Those of the name and the label, if a header says so. The first row shows what they hold."""
    first = table.first_listed()
    if not first or sum(map(bool, first.cells)) < 2:
        return None
    titled = [index for index, title in enumerate(table.header) if _LABEL_TITLE.fullmatch(title)]
    values = {index: _checked_label(first.cells[index], is_titled=True) for index in titled}
    labels = [index for index in titled if values[index] not in ("", _UNUSABLE)] or titled[:1]
    others = [index for index in range(len(table.header)) if index not in labels]
    # A running number comes before a name that has no suffix, and may look the same.
    name = table.name_column(others if any(map(has_suffix, first.cells)) else reversed(others))
    if name is None:
        return None
    labels = [index for index in labels if WNID.fullmatch(values[index])][:1] or labels
    if len(labels) > 1:
        raise BitsweepError(
            f"{table.where(first)}: both {table.header[labels[0]]!r} and "
            f"{table.header[labels[1]]!r} could be the class index. Remove or rename one of these "
            "columns."
        )
    return name, labels[0]


def _checked_label(text: str, is_titled: bool) -> str:
    """Only in a titled column is a comma a decimal point, and a wnid a label."""
    if not text or (is_titled and WNID.fullmatch(text)):
        return text
    number = text.replace(",", ".") if is_titled else text
    is_whole = re.fullmatch(NUMBER, number) and Decimal(number) == int(Decimal(number))
    return str(int(Decimal(number))) if is_whole else _UNUSABLE


def _has_class(row: LabelRow) -> bool:
    return row.label not in ("", _UNUSABLE)


def _are_paths(rows: Sequence[LabelRow]) -> bool:
    return bool(rows) and not any(row.label for row in rows)


def _labels(rows: Sequence[LabelRow]) -> list[Entry]:
    labels = []
    for row in rows:
        if not _has_class(row):
            raise BitsweepError(
                f"{row.where}: expected a file name and a class index, not {row.line[:80]!r}."
            )
        label = index_of(row.label, row.where) if WNID.fullmatch(row.label) else int(row.label)
        require_index(label, row.name, Entry(row.name).validation_number, row.where)
        labels.append(Entry(row.name, label))
    return labels


class _ImagesByName:
    """Many folders may each hold an image of one name, so their paths' endings are indexed too."""

    def __init__(self, images: Sequence[Entry]) -> None:
        self._by_key: dict[str, list[Entry]] = defaultdict(list)
        for image in images:
            self._by_key[key_of(image.name)].append(image)
        self._by_ending: dict[tuple[Callable[[str], str], str], list[Entry]] = defaultdict(list)
        self._by_path = {image.name: image for image in images}
        for image in chain.from_iterable(same for same in self._by_key.values() if len(same) > 1):
            for spelled in (folded, str):
                parts = spelled(image.name).lstrip("/").split("/")
                for start in range(len(parts)):
                    self._by_ending[spelled, "/".join(parts[start:])].append(image)

    def matches(self, name: str, folder: str) -> list[Entry]:
        """The images that a list in this folder may mean."""
        matches = self._by_key.get(key_of(name), [])
        for spelled in (folded, str):
            if len(matches) > 1:
                matches = self._by_ending.get((spelled, spelled(name.lstrip("/"))), matches)
        beside = self._by_path.get(f"{folder}/{name}")
        return [beside] if beside and len(matches) > 1 else matches


def joined(
    listing: Listing, file: Entry, labels: Sequence[Entry], not_named: str = "have no label"
) -> ImageSet:
    """`labels` have names as the file gives them. They are paired by name, never by order."""
    images, index = listing.images, _ImagesByName(listing.images)
    found: dict[Entry, int | None] = {}
    missing = []
    for named in labels:
        matches = index.matches(named.name, file.name.rpartition("/")[0])
        if len(matches) > 1:
            raise BitsweepError(
                f"{file.name} names {named.name}, which could be {matches[0].name} or "
                f"{matches[1].name}. Write its path from the folder."
            )
        if not matches:
            missing.append(named.name)
        elif found.setdefault(matches[0], named.label) != named.label:
            raise BitsweepError(f"{file.name} gives {named.name} two labels. Keep one.")
    if not found:
        raise BitsweepError(f"No image that {file.name} names is in {listing.root}.")
    unlisted = [image.base_name for image in images if image not in found]
    notes = left_out(missing, "listed images are missing") + left_out(unlisted, not_named)
    entries = tuple(image._replace(label=found[image]) for image in images if image in found)
    return ImageSet(listing.root.name, entries, notes)
