"""The files under a path, with archives looked into as if they were folders."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bitsweep.data.images.image_set import Entry
from bitsweep.data.images.split_names import beside_validation
from bitsweep.data.images.storage import ARCHIVES, members, read_bytes
from bitsweep.support.errors import BitsweepError
from bitsweep.support.text import decode_typed_text

IMAGES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".dib", ".webp", ".gif"),
    *(".tif", ".tiff", ".heic", ".heif", ".hif", ".avif", ".jp2", ".j2k", ".jpx", ".tga", ".pcx"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".qoi"),
)
_TABLES = (".parquet",)
_NO_IMAGES_INSIDE = ("Annotations", "ImageSets")
"""Kaggle's ImageSets holds a val.txt of running numbers, which are no labels."""


@dataclass(frozen=True, eq=False)
class Listing:
    """`unread` names the folders and archives that were not looked into."""

    root: Path
    files: tuple[Entry, ...]
    unread: tuple[str, ...] = ()

    def relative(self, name: str) -> str:
        return name.removeprefix(f"{self.root}/")

    def ending(self, *suffixes: str) -> list[Entry]:
        return [entry for entry, name in self._base_names if name.endswith(suffixes)]

    @cached_property
    def images(self) -> tuple[Entry, ...]:
        return tuple(self.ending(*IMAGES))

    @property
    def tables(self) -> list[Entry]:
        return self.ending(*_TABLES)

    def named(self, *names: str) -> Entry | None:
        """The file nearest to the root with one of these lower-case names."""
        found = (entry for entry, name in self._base_names if name in names)
        return min(found, key=lambda entry: entry.name.count("/"), default=None)

    @cached_property
    def _base_names(self) -> list[tuple[Entry, str]]:
        return [(entry, entry.base_name.lower()) for entry in self.files]

    def with_neighbours(self) -> Listing:
        """Label files often lie beside the images' folder or archive, not in it."""
        folders = [self.root.parent]
        folders += [folder.parent for folder in self.root.parents if folder.name == "ILSVRC"]
        beside: list[Entry] = []
        for path in sorted(child for folder in folders for child in folder.iterdir()):
            if _is_devkit(path.name):
                beside += _entries(path, only_validation=False, unread=[])
            elif path.suffix.lower() in (".txt", ".csv", ".tsv", ".mat"):
                beside.append(Entry(str(path)))
        return Listing(self.root, (*self.files, *beside))


def text_of(entry: Entry) -> str:
    return decode_typed_text(read_bytes(entry), entry.name)


def list_files(root: Path, only_validation: bool) -> Listing:
    """In a fixed order, without hidden files."""
    if not root.exists():
        raise BitsweepError(f"{root} does not exist. Give a folder or an archive of images.")
    unread: list[str] = []
    files = tuple(_entries(root, only_validation, unread))
    listing = Listing(root, files, tuple(unread))
    if not listing.images and not listing.tables:
        others = [*unread, *(file.name for file in files)]
        found = f" It holds {listing.relative(others[0])}." if others and root.is_dir() else ""
        raise BitsweepError(
            f"{root} holds no images ({', '.join(IMAGES)}) and no parquet files.{found} Other "
            "data is given as one .npz or .txt file."
        )
    return listing


def _is_devkit(name: str) -> bool:
    return "devkit" in name.lower()


def _is_visible(name: str) -> bool:
    return (name == "." or not name.startswith(".")) and name != "__MACOSX"


def _unwanted(names: set[str], only_validation: bool) -> set[str]:
    """Of neighbouring folders, archives and tables."""
    unwanted = names.intersection(_NO_IMAGES_INSIDE)
    if only_validation:
        unwanted |= {name for name in beside_validation(names) if not _is_devkit(name)}
    return unwanted


def _entries(root: Path, only_validation: bool, unread: list[str]) -> Iterator[Entry]:
    if not root.is_dir():
        is_archive = root.name.lower().endswith(ARCHIVES)
        yield from _inside(str(root), only_validation, unread) if is_archive else [Entry(str(root))]
        return
    files = list(_walk(root, only_validation, unread))
    # Beside unpacked images, an archive is only what they came from.
    is_unpacked = any(file.lower().endswith(IMAGES) for file in files)
    for file in files:
        if not file.lower().endswith(ARCHIVES):
            yield Entry(file)
        elif not is_unpacked or _is_devkit(os.path.basename(file)):
            yield from _inside(file, only_validation, unread)
        else:
            unread.append(file)


def _walk(root: Path, only_validation: bool, unread: list[str]) -> Iterator[str]:
    def on_error(error: OSError) -> None:
        unread.append(f"{error.filename} ({error.strerror})")

    visited = set()
    for parent, folders, names in os.walk(root, onerror=on_error, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        holders = {*folders, *(n for n in names if n.lower().endswith((*ARCHIVES, *_TABLES)))}
        unwanted = _unwanted(set(filter(_is_visible, holders)), only_validation)
        unread += (os.path.join(parent, name) for name in sorted(unwanted))
        folders[:], names[:] = (
            sorted(filter(_is_visible, set(children) - unwanted)) for children in (folders, names)
        )
        yield from (os.path.join(parent, name) for name in names)


def _inside(archive: str, only_validation: bool, unread: list[str]) -> list[Entry]:
    entries = [e for e in members(archive) if all(map(_is_visible, e.member.split("/")))]
    children = defaultdict(set)
    for folder in {entry.member.rpartition("/")[0] for entry in entries}:
        parts = folder.split("/")
        for depth, name in enumerate(parts):
            children[tuple(parts[:depth])].add(name)
    unwanted = sorted(
        "/".join((*parent, name))
        for parent, names in children.items()
        for name in _unwanted(names - {""}, only_validation)
    )
    unread += (f"{archive}/{folder}" for folder in unwanted)
    prefixes = tuple(f"{folder}/" for folder in unwanted)
    return [entry for entry in entries if not entry.member.startswith(prefixes)]
