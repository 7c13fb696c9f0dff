"""Detects the form of a data set. A new form is one more reader in the list."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bitsweep.data.images import label_list
from bitsweep.data.images.class_folders import (
    label_in_name,
    read_numbered_folders,
    read_wnid_folders,
    read_wnid_names,
)
from bitsweep.data.images.image_set import Entry, ImageSet, digest_of, left_out
from bitsweep.data.images.leftovers import unread_files, unused_labels
from bitsweep.data.images.listing import Listing, list_files
from bitsweep.data.images.sample import bundled_sample
from bitsweep.data.images.shards import read_parquet, read_webdataset, rows_of
from bitsweep.data.images.split_names import OTHER_SPLIT, VALIDATION
from bitsweep.data.images.storage import read_bytes
from bitsweep.data.images.user_labels import class_lists, label_files
from bitsweep.support.errors import BitsweepError

_LABEL_FILES = (label_list.read_kaggle, label_list.read_listed, label_list.read_devkit)
_PATHS = (read_wnid_folders, read_wnid_names, read_numbered_folders)
_READERS = (
    *(read_parquet, read_webdataset, *_LABEL_FILES),
    *(read_wnid_folders, read_wnid_names, label_list.read_table, read_numbered_folders),
)
NO_LABELS = (
    "no top-1, as the images have no labels: add a val.txt of file names and class indices, or "
    "sort them into folders named by wnid"
)


def read_dataset(path: str | None, needs_labels: bool = True) -> ImageSet:
    """Without `needs_labels`, labels that are not ImageNet's give a note and no error."""
    if path is None:
        return bundled_sample()
    listing = list_files(Path(path), only_validation=True)
    try:
        images = _with_labels(listing)
    except BitsweepError as error:
        if needs_labels:
            raise
        note = f"the labels are not used, and are not ImageNet's: {error}"
        images = _noting(_all_images(listing), note.rstrip("."))
    return _finished(images, listing)


def read_calibration(path: str) -> ImageSet:
    """Every image, with ImageNet's labels if all of them have one."""
    listing = list_files(Path(path), only_validation=False)
    images = _all_images(listing)
    with suppress(BitsweepError):
        labelled = {entry._replace(label=None): entry for entry in _with_labels(listing).entries}
        if labelled.keys() >= set(images.entries):
            images = replace(images, entries=tuple(labelled[entry] for entry in images.entries))
    return _finished(images, listing)


def read_unlabelled(path: str) -> ImageSet:
    listing = list_files(Path(path), only_validation=False)
    return _noting(_all_images(listing), *unread_files(listing))


def _finished(images: ImageSet, listing: Listing) -> ImageSet:
    files = [*label_files(listing), *class_lists(listing), *listing.ending(".cls")]
    # An archive's members change only with it.
    state = digest_of(read_bytes(file) for file in files if not file.member)
    return replace(_noting(images, *unread_files(listing)), label_state=state)


def _with_labels(listing: Listing) -> ImageSet:
    notes: tuple[str, ...] = ()
    if listed := label_list.read_paths(listing):
        file, chosen = listed
        dropped = {file, *listing.images}.difference(chosen.entries)
        files = tuple(entry for entry in listing.files if entry not in dropped)
        listing, notes = replace(listing, files=files), chosen.notes
    for reader in _READERS:
        if images := reader(listing):
            unused = unused_labels(listing) if reader in _PATHS else ()
            return _noting(images, *_doubts(images), *notes, *unused)
    return _noting(_by_neighbours(listing), *notes)


def _by_neighbours(listing: Listing) -> ImageSet:
    """Any folder can lie beside label files, so these must be for its images."""
    unused = []
    if any(image.validation_number for image in listing.images):
        wider = listing.with_neighbours()
        if images := next(
            filter(None, (r(wider) for r in (*_LABEL_FILES, label_list.read_table))), None
        ):
            return images
    beside = (file for file in listing.root.parent.glob("[Vv]*") if file.is_file())
    for path in sorted(
        file for file in beside if file.name.lower() in (*label_list.LISTS, *label_list.TABLES)
    ):
        if not (named := label_list.count_named(listing, file := Entry(str(path)))):
            continue
        is_whole = named == len(listing.images) and not OTHER_SPLIT.search(listing.root.name)
        wider = replace(listing, files=(*listing.images, file))
        is_theirs = is_whole or VALIDATION.search(listing.root.name)
        if is_theirs and (images := label_list.read_listed(wider) or label_list.read_table(wider)):
            return images
        unused.append(file.name)
    notes = unused_labels(listing, unused, also_folders=True)
    return _noting(_all_images(listing), NO_LABELS, *notes)


def _doubts(images: ImageSet) -> tuple[str, ...]:
    in_names = {e: label for e in images.entries if (label := label_in_name(e)) is not None}
    others = [entry.base_name for entry, label in in_names.items() if entry.label != label]
    notes = left_out(others, "have another label than the wnid in their name")
    if from_training := sum(entry.validation_number is None for entry in in_names):
        note = f"{from_training} are named like training images, which flatter a pretrained model"
        return note, *notes
    return notes


def _noting(images: ImageSet, *notes: str) -> ImageSet:
    return replace(images, notes=(*images.notes, *notes))


def _all_images(listing: Listing) -> ImageSet:
    rows = [row for table in listing.tables for row in rows_of(table.path, with_labels=False)[0]]
    return ImageSet(listing.root.name, (*listing.images, *rows))
