"""Detects the form of a data set. A new form is one more reader in the list."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Literal

from bitsweep.datasets.class_folders import (
    label_in_name,
    read_numbered_folders,
    read_wnid_folders,
    read_wnid_names,
)
from bitsweep.datasets.image_set import ImageSet
from bitsweep.datasets.label_list import read_devkit, read_kaggle, read_listed
from bitsweep.datasets.listing import Listing, list_files
from bitsweep.datasets.sample import bundled_sample
from bitsweep.datasets.shards import read_parquet, read_webdataset, rows_of

_LABEL_FILES = (read_kaggle, read_listed, read_devkit)
_READERS = (
    *(read_parquet, read_webdataset, *_LABEL_FILES),
    *(read_wnid_folders, read_wnid_names, read_numbered_folders),
)
NO_LABELS = (
    "no top-1, as the images have no labels: add a val.txt of file names and class indices, or "
    "sort them into folders named by wnid"
)


def kind_of(path: str | None) -> Literal["images", "arrays", "text"]:
    suffix = Path(path or "").suffix.lower()
    return "arrays" if suffix == ".npz" else "text" if suffix == ".txt" else "images"


def read_dataset(path: str | None) -> ImageSet:
    if path is None:
        return bundled_sample()
    listing = list_files(Path(path), only_validation=True)
    images = next(filter(None, (reader(listing) for reader in _READERS)), None)
    # Any folder can lie beside ImageNet's label files, which are only for ImageNet's images.
    if not images and any(image.validation_number for image in listing.images):
        wider = listing.with_neighbours()
        images = next(filter(None, (reader(wider) for reader in _LABEL_FILES)), None)
    if not images:
        return replace(_all_images(listing), notes=(NO_LABELS,))
    from_training = sum(
        entry.validation_number is None and label_in_name(entry) is not None
        for entry in images.entries
    )
    if from_training:
        note = f"{from_training} are named like training images, which flatter a pretrained model"
        return replace(images, notes=(*images.notes, note))
    return images


def read_unlabelled(path: str) -> ImageSet:
    return _all_images(list_files(Path(path), only_validation=False))


def _all_images(listing: Listing) -> ImageSet:
    rows = [row._replace(label=None) for table in listing.tables for row in rows_of(table.path)[0]]
    return ImageSet(listing.root.name, (*listing.images, *rows))
