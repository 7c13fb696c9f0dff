"""The files under a path, with archives looked into as if they were folders."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bitsweep.datasets.image_set import Entry
from bitsweep.datasets.storage import ARCHIVES, members, read_bytes
from bitsweep.errors import BitsweepError
from bitsweep.files import decode_typed_text

IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
_TABLES = (".parquet",)
_VALIDATION = re.compile(r"(?<![a-z])val(id|idation)?(?![a-z])", re.IGNORECASE)
_OTHER_SPLIT = re.compile(r"(?<![a-z])(train|test)(?![a-z])", re.IGNORECASE)
_NO_IMAGES_INSIDE = ("__MACOSX", "Annotations", "ImageSets")
"""Kaggle's ImageSets holds a val.txt of running numbers, which are no labels."""


@dataclass(frozen=True)
class Listing:
    root: Path
    files: tuple[Entry, ...]

    def ending(self, *suffixes: str) -> list[Entry]:
        return [entry for entry in self.files if entry.name.lower().endswith(suffixes)]

    @property
    def images(self) -> list[Entry]:
        return self.ending(*IMAGES)

    @property
    def tables(self) -> list[Entry]:
        return self.ending(*_TABLES)

    def named(self, *names: str) -> Entry | None:
        """The file nearest to the root with one of these lower-case names."""
        found = (entry for entry in self.files if entry.base_name.lower() in names)
        return min(found, key=lambda entry: entry.name.count("/"), default=None)

    def with_neighbours(self) -> Listing:
        """Label files often lie beside the images' folder or archive, not in it."""
        folders = [self.root.parent]
        folders += [each.parent for each in self.root.parents if each.name == "ILSVRC"]
        beside: list[Entry] = []
        for path in sorted(each for folder in folders for each in folder.iterdir()):
            if _is_devkit(path.name):
                beside += _entries(path, only_validation=False)
            elif path.suffix.lower() in (".txt", ".csv", ".mat"):
                beside.append(Entry(str(path)))
        return Listing(self.root, (*self.files, *beside))


def text_of(entry: Entry) -> str:
    return decode_typed_text(read_bytes(entry))


def list_files(root: Path, only_validation: bool) -> Listing:
    """In a fixed order, without hidden files."""
    if not root.exists():
        raise BitsweepError(f"{root} does not exist. Give a folder or an archive of images.")
    listing = Listing(root, tuple(_entries(root, only_validation)))
    if not listing.images and not listing.tables:
        raise BitsweepError(f"{root} holds no images ({', '.join(IMAGES)}) and no parquet files.")
    return listing


def _is_devkit(name: str) -> bool:
    return "devkit" in name.lower()


def _is_visible(name: str) -> bool:
    return (name == "." or not name.startswith(".")) and name not in _NO_IMAGES_INSIDE


def _validation_part(names: Iterable[str]) -> list[str]:
    """Of neighbouring folders, archives and tables, those that are not of another split."""
    names = list(names)
    if own := [name for name in names if _VALIDATION.fullmatch(name)]:
        return own + [name for name in names if _is_devkit(name)]
    if any(_VALIDATION.search(name) for name in names):
        return [name for name in names if _VALIDATION.search(name) or not _OTHER_SPLIT.search(name)]
    return names


def _entries(root: Path, only_validation: bool) -> Iterator[Entry]:
    if not root.is_dir():
        is_archive = root.name.lower().endswith(ARCHIVES)
        yield from _inside(str(root), only_validation) if is_archive else [Entry(str(root))]
        return
    files = list(_walk(root, only_validation))
    # Beside unpacked images, an archive is only what they came from.
    is_unpacked = any(file.lower().endswith(IMAGES) for file in files)
    for file in files:
        if not file.lower().endswith(ARCHIVES):
            yield Entry(file)
        elif not is_unpacked or _is_devkit(os.path.basename(file)):
            yield from _inside(file, only_validation)


def _walk(root: Path, only_validation: bool) -> Iterator[str]:
    visited = set()
    for parent, folders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        holders = {*folders, *(n for n in names if n.lower().endswith((*ARCHIVES, *_TABLES)))}
        unwanted = holders.difference(_validation_part(holders)) if only_validation else set()
        folders[:], names[:] = (
            sorted(filter(_is_visible, set(each) - unwanted)) for each in (folders, names)
        )
        yield from (os.path.join(parent, name) for name in names)


def _inside(archive: str, only_validation: bool) -> list[Entry]:
    entries = [e for e in members(archive) if all(map(_is_visible, e.member.split("/")))]
    folders = {entry.member.rpartition("/")[0] for entry in entries}
    if only_validation:
        names = {name for folder in folders for name in folder.split("/")}
        if any(map(_VALIDATION.fullmatch, names)):
            other = set(filter(_OTHER_SPLIT.fullmatch, names))
            entries = [entry for entry in entries if other.isdisjoint(entry.member.split("/"))]
    return entries
