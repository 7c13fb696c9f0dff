"""Labels that are in an image's path: a class folder, or a wnid in the file's name."""

import re
from collections.abc import Callable
from dataclasses import replace

from bitsweep.data.images.classes import WNID, class_indices, index_of
from bitsweep.data.images.image_set import Entry, ImageSet, left_out
from bitsweep.data.images.listing import Listing
from bitsweep.data.images.split_names import OTHER_SPLIT
from bitsweep.support.errors import BitsweepError

NUMBERED_FOLDERS = "the folders' numbers are taken for ImageNet's class indices"
_NUMBER = re.compile(r"[0-9]+")
_DATE = re.compile(r"(?<![A-Za-z0-9])(19|20)[0-9]{2}(?![0-9])")
_DAYS = 31
_WNID_IN_NAME = re.compile(rf"^({WNID.pattern})(?:_|$)|_({WNID.pattern})$", re.IGNORECASE)


def read_wnid_folders(listing: Listing) -> ImageSet | None:
    def label(entry: Entry) -> int | None:
        wnid = _folder(listing, entry, WNID)
        return index_of(wnid, entry.name) if wnid else None

    return _labelled(listing, label, "are in no class folder")


def read_numbered_folders(listing: Listing) -> ImageSet | None:
    if not (numbers := _class_numbers(listing)):
        return None

    def label(entry: Entry) -> int | None:
        number = _folder(listing, entry, _NUMBER)
        if number and int(number) >= len(class_indices()):
            raise BitsweepError(
                f"{entry.name}: the folder {number} is not a class index. Number the folders "
                "from 0 to 999, in the order of their sorted wnids."
            )
        return int(number) if number else None

    images = _labelled(listing, label, "are in no class folder")
    if images and len(numbers) < len(class_indices()):
        return replace(images, notes=(*images.notes, NUMBERED_FOLDERS))
    return images


def _class_numbers(listing: Listing) -> set[str]:
    """The names of the numbered folders, unless they look like dates, or like parts of albums."""
    parents, numbers, inside = set(), set(), 0
    for entry in listing.images:
        folders = (entry.member or listing.relative(entry.name)).split("/")[:-1]
        if depths := [depth for depth, name in enumerate(folders) if _NUMBER.fullmatch(name)]:
            above = folders[: depths[-1]]
            parents.add(tuple(name for name in above if not OTHER_SPLIT.fullmatch(name)))
            numbers.add(folders[depths[-1]])
            inside += 1
    if len(parents) != 1 or 2 * inside < len(listing.images):
        return set()
    highest = max(map(int, numbers))
    parent = [listing.root.parent.name, listing.root.name, *parents.pop()][-2:]
    is_padded = any(re.fullmatch(r"0[1-9]", number) for number in numbers)
    is_dated = _DATE.search(parent[-1]) or (_DATE.search(parent[0]) and _NUMBER.match(parent[1]))
    are_days = min(map(int, numbers)) >= 1 and highest <= _DAYS and (is_padded or is_dated)
    # 1000 is a class folder that is numbered from 1, which is refused.
    return set() if are_days or highest > len(class_indices()) else numbers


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
