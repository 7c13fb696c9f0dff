"""Images with a file that labels them: Caffe's val.txt, Kaggle's table or the devkit."""

from __future__ import annotations

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from bitsweep.datasets.classes import WNID, index_of, require_index
from bitsweep.datasets.image_set import Entry, ImageSet, left_out
from bitsweep.datasets.listing import Listing, text_of
from bitsweep.datasets.storage import read_bytes
from bitsweep.errors import BitsweepError

_LINE = re.compile(r"""["']?(.+?)["']?[\s,;|]+["']?([+-]?\d+)(?:\.0+)?["']?[\s,;|]*""")
_NAMES_AN_IMAGE = re.compile(r"\.(jpe?g|png|bmp|webp|tiff?)\b", re.IGNORECASE)
_EXTRA_COLUMN = re.compile(_NAMES_AN_IMAGE.pattern + r"""["']?[\s,;|]+\S""", re.IGNORECASE)
_BLANK = ",;|\"' \t\x1a"
_Labels = Sequence[Entry]
"""Entries that hold a name as the file gives it, and its label."""


def read_listed(listing: Listing) -> ImageSet | None:
    file = listing.named("val.txt", "val_map.txt")
    return _joined(listing, file, list(_listed_labels(file))) if file else None


def read_kaggle(listing: Listing) -> ImageSet | None:
    if not (file := listing.named("loc_val_solution.csv")):
        return None
    labels: list[Entry] = []
    for where, line in lines_of(file):
        words = re.split(f"[{_BLANK}]+", line)
        wnid = next(filter(WNID.fullmatch, words), None)
        name = next((word for word in words if word != wnid and not word.isdigit()), None)
        if wnid and name:
            labels.append(Entry(name, index_of(wnid, where)))
        elif labels or "imageid" not in line.lower():
            raise BitsweepError(f"{where}: expected an image's id and a wnid, not {line[:80]!r}.")
    return _joined(listing, file, labels)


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
    return _joined(listing, file, labels)


def lines_of(file: Entry) -> Iterator[tuple[str, str]]:
    """Each line that says something, after where it stands."""
    for number, raw in enumerate(text_of(file).splitlines(), 1):
        if (line := raw.strip().strip(_BLANK)) and not line.startswith("#"):
            yield f"{file.name}, line {number}", line


def _devkit_wnids(listing: Listing, ground_truth: Entry) -> dict[str, str]:
    from scipy.io import loadmat

    if not (meta := listing.named("meta.mat")):
        raise BitsweepError(f"{ground_truth.name} needs the devkit's meta.mat beside it.")
    try:
        synsets = loadmat(io.BytesIO(read_bytes(meta)), squeeze_me=True)["synsets"]
        return {str(int(each[0])): str(each[1]) for each in synsets if each[4] == 0}
    except Exception as error:
        raise BitsweepError(f"{meta.name} is not the devkit's. Fetch it again.") from error


def _listed_labels(file: Entry) -> Iterator[Entry]:
    is_first = True
    for where, line in lines_of(file):
        match = _LINE.fullmatch(line)
        # A name that goes on after its suffix has swallowed another column.
        if not match or _EXTRA_COLUMN.search(match[1]):
            if is_first and not _NAMES_AN_IMAGE.search(line):
                continue
            raise BitsweepError(
                f"{where}: expected a file name and a class index, not {line[:80]!r}."
            )
        named, is_first = Entry(match[1].strip().replace("\\", "/"), int(match[2])), False
        require_index(int(match[2]), named.name, named.validation_number, where)
        yield named


def _joined(listing: Listing, file: Entry, labels: _Labels) -> ImageSet:
    """By name, never by order."""
    images, by_identity = listing.images, defaultdict(list)
    for image in images:
        by_identity[image.identity.lower()].append(image)
    found: dict[Entry, int | None] = {}
    missing = []
    for named in labels:
        matches = by_identity.get(named.identity.lower(), [])
        if len(matches) > 1:
            ending = f"/{named.name}".lower()
            matches = [each for each in matches if each.name.lower().endswith(ending)] or matches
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
    notes = left_out(missing, "listed images are missing") + left_out(unlisted, "have no label")
    entries = tuple(image._replace(label=found[image]) for image in images if image in found)
    return ImageSet(listing.root.name, entries, notes)
