"""Labels that are in an image's path: a class folder, or a wnid in the file's name."""

from __future__ import annotations

import re
from collections.abc import Callable

from bitsweep.datasets.classes import WNID, class_indices, index_of
from bitsweep.datasets.image_set import Entry, ImageSet, left_out
from bitsweep.datasets.listing import Listing
from bitsweep.errors import BitsweepError

_NUMBER = re.compile(r"[0-9]+")
_WNID_IN_NAME = re.compile(rf"^({WNID.pattern})(?:_|$)|_({WNID.pattern})$", re.IGNORECASE)


def read_wnid_folders(listing: Listing) -> ImageSet | None:
    def label(entry: Entry) -> int | None:
        wnid = _folder(listing, entry, WNID)
        return index_of(wnid, entry.name) if wnid else None

    return _labelled(listing, label, "are in no class folder")


def read_numbered_folders(listing: Listing) -> ImageSet | None:
    def label(entry: Entry) -> int | None:
        number = _folder(listing, entry, _NUMBER)
        if number and int(number) >= len(class_indices()):
            raise BitsweepError(
                f"{entry.name}: the folder {number} is not a class index. Number the folders "
                "from 0 to 999, in the order of their sorted wnids."
            )
        return int(number) if number else None

    return _labelled(listing, label, "are in no class folder")


def read_wnid_names(listing: Listing) -> ImageSet | None:
    return _labelled(listing, label_in_name, "have no wnid in their name")


def label_in_name(entry: Entry) -> int | None:
    match = _WNID_IN_NAME.search(entry.stem)
    return index_of(match[1] or match[2], entry.name) if match else None


def _folder(listing: Listing, entry: Entry, pattern: re.Pattern[str]) -> str | None:
    folders = entry.name.removeprefix(str(listing.root)).split("/")[:-1]
    return next(filter(pattern.fullmatch, reversed(folders)), None)


def _labelled(
    listing: Listing, label_of: Callable[[Entry], int | None], why_not: str
) -> ImageSet | None:
    entries = [entry._replace(label=label_of(entry)) for entry in listing.images]
    known = tuple(entry for entry in entries if entry.label is not None)
    unknown = [entry.name for entry in entries if entry.label is None]
    return ImageSet(listing.root.name, known, left_out(unknown, why_not)) if known else None
