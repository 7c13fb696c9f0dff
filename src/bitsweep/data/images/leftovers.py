"""Notes on what a data set's folder holds besides the images and labels that are used."""

import re
from collections.abc import Sequence

from bitsweep.data.images.image_set import Entry, left_out
from bitsweep.data.images.listing import Listing

_MAY_HOLD_LABELS = (
    *(".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".mat", ".cls"),
    *(".xls", ".xlsx", ".ods"),
)
_NO_DATA = re.compile(r"(readme|licen[sc]e|copying)\b.*|thumbs\.db|desktop\.ini|.*\.md")
_NAMED = 3


def unread_files(listing: Listing) -> tuple[str, ...]:
    read = {*listing.images, *listing.tables, *listing.ending(*_MAY_HOLD_LABELS)}
    others = [
        entry.name for entry in listing.files if entry not in read and _is_data(listing, entry)
    ]
    unknown = [listing.relative(name) for name in others]
    notes = left_out(unknown, "files are no images of a known kind and are left out")
    if unread := [listing.relative(name) for name in listing.unread]:
        names = ", ".join(unread[:_NAMED]) + (", ..." if len(unread) > _NAMED else "")
        notes += (f"{len(unread)} folders or archives are left out: {names}",)
    return notes


def unused_labels(
    listing: Listing, beside: Sequence[str] = (), also_folders: bool = False
) -> tuple[str, ...]:
    """For a data set whose labels, if it has any, come from no file."""
    files = [entry.name for entry in listing.ending(*_MAY_HOLD_LABELS) if _is_data(listing, entry)]
    names = [listing.relative(name) for name in (*beside, *files)]
    notes = left_out(names, "files that may hold labels are not used")
    folders = {listing.relative(image.name).rpartition("/")[0] for image in listing.images} - {""}
    if also_folders and len(folders) > 1:
        notes += left_out(sorted(folders), "folders' names are not used as labels")
    return notes


def _is_data(listing: Listing, entry: Entry) -> bool:
    is_devkit = "devkit" in listing.relative(entry.name).lower()
    return not is_devkit and not _NO_DATA.fullmatch(entry.base_name.lower())
