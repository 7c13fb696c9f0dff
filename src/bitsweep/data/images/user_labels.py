"""Images with labels of their owner's choice: in a list, in shards, or as folders' names."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bitsweep.data.class_names import NAME_LISTS, nearest_class_names
from bitsweep.data.delimited import title_key
from bitsweep.data.images.image_set import Entry, ImageSet, left_out
from bitsweep.data.images.label_list import joined
from bitsweep.data.images.label_table import LabelRow, LabelTable, as_path, key_of
from bitsweep.data.images.leftovers import unread_files, unused_labels
from bitsweep.data.images.listing import Listing, list_files, text_of
from bitsweep.data.images.shards import rows_of
from bitsweep.data.images.split_names import OTHER_SPLIT, VALIDATION
from bitsweep.data.labels import LABEL_TITLES, UnusableLabels

_LISTS = [
    f"{stem}.{suffix}"
    for stem in ("val", "val_map", "valid", "validation", "labels", "metadata", "test", "train")
    for suffix in ("csv", "tsv", "txt")
]
_NAME_TITLES = ("file", "filename", "filepath", "path", "image", "imagepath", "imageid", "id")


class UserLabels(NamedTuple):
    """`labels` has one for each image, which is empty where the data gives none.

    `listed` are the classes' names, in the order of their indices, if the data has such a list.
    """

    images: ImageSet
    labels: list[str]
    are_folders: bool = False
    listed: tuple[str, ...] = ()


def read_user_labels(path: str, is_scored: bool) -> UserLabels | None:
    """None if the images have no labels."""
    listing = list_files(Path(path), only_validation=is_scored)
    found = _from_shards(listing) or _from_list(listing) or _from_folders(listing, is_scored)
    if not found or not any(found.labels):
        return None
    notes = (*found.images.notes, *unread_files(listing))
    listed = found.listed or nearest_class_names(_list_folders(listing))
    return found._replace(images=replace(found.images, notes=notes), listed=listed)


def class_lists(listing: Listing) -> list[Entry]:
    """The files that may name the classes of numbered labels."""
    files = (folder / name for folder in _list_folders(listing) for name in NAME_LISTS)
    return [Entry(str(file)) for file in files if file.is_file()]


def _list_folders(listing: Listing) -> list[Path]:
    """The data's own comes first. The folder above counts only for a split or an archive."""
    inside = listing.named(*NAME_LISTS)
    folders = [Path(inside.path).parent] if inside and not inside.member else []
    is_part = not listing.root.is_dir() or VALIDATION.fullmatch(listing.root.name)
    return [*folders, listing.root, listing.root.parent] if is_part else [*folders, listing.root]


def label_files(listing: Listing) -> list[Entry]:
    """Those that may list its images, the likeliest first. One may lie beside their folder."""
    stem = listing.root.name.lower().partition(".")[0]
    wanted = [*(f"{stem}.{suffix}" for suffix in ("csv", "tsv", "txt")), *_LISTS]
    beside = [path for path in listing.root.parent.glob("*.*") if path.name.lower() in wanted]
    outside = Listing(listing.root, tuple(Entry(str(path)) for path in beside if path.is_file()))
    found = (where.named(name) for where in (listing, outside) for name in wanted)
    return list(dict.fromkeys(filter(None, found)))


def _from_shards(listing: Listing) -> UserLabels | None:
    labels: dict[Entry, str] = {}
    names: list[str] = []
    for table in listing.tables:
        rows, names = rows_of(table.path)
        named: dict[int | None, str] = {None: "", **dict(enumerate(names))}
        labels |= {row._replace(label=None): named.get(row.label, str(row.label)) for row in rows}
    if files := {entry.name.rpartition(".")[0]: entry for entry in listing.ending(".cls")}:
        for image in listing.images:
            file = files.get(image.name.rpartition(".")[0])
            labels[image] = text_of(file).strip() if file else ""
    if not labels:
        return None
    images = ImageSet(listing.root.name, tuple(labels))
    return UserLabels(images, list(labels.values()), listed=tuple(names))


def _from_list(listing: Listing) -> UserLabels | None:
    keys = {key_of(image.name) for image in listing.images}
    for file in label_files(listing):
        text = text_of(file)
        # Another split's list, or one of the classes' names, may have any form.
        words = {*text.split(), *re.split(r'[\r\n\t,;|"]', text)}
        if keys.isdisjoint(key_of(as_path(word)) for word in words):
            continue
        table = LabelTable(file, keys, _is_title, strict=True)
        rows = [row for row in _rows(table, file.name) if table.names_an_image(row.name)]
        if not rows:
            continue
        spellings = list(dict.fromkeys(row.label for row in rows))
        numbers = {label: index for index, label in enumerate(spellings)}
        images = joined(listing, file, [Entry(row.name, numbers[row.label]) for row in rows])
        entries = tuple(entry._replace(label=None) for entry in images.entries)
        labels = [spellings[entry.label or 0] for entry in images.entries]
        return UserLabels(replace(images, entries=entries), labels)
    return None


def _is_title(cell: str) -> bool:
    return title_key(cell) in (*LABEL_TITLES, *_NAME_TITLES)


def _rows(table: LabelTable, where: str) -> list[LabelRow]:
    """A list of paths alone gives none."""
    if table.rows and len(table.rows[0].cells) == 1:
        table.split_by_lines()
        table.rows = [row for row in table.rows if all(row.cells)]
    width = len(table.rows[0].cells) if table.rows else 0
    titles = list(map(title_key, table.header))
    label = next((titles.index(title) for title in LABEL_TITLES if title in titles), None)
    name = table.name_column(index for index in range(width) if index != label)
    if name is None or not any(table.is_present(row.cells[name]) for row in table.rows):
        return []
    if label is None and width > 2:
        raise UnusableLabels(
            f"It is not clear which column of {where} holds the labels. Call it `label`."
        )
    return table.label_rows(name, 1 - name if label is None else label)


def _from_folders(listing: Listing, is_scored: bool) -> UserLabels:
    """An image's class is its first folder, below those that only wrap the data or split it."""
    folders = {entry: listing.relative(entry.name).split("/")[:-1] for entry in listing.images}
    notes = unused_labels(listing)
    while tops := _wrappers([parts for parts in folders.values() if parts]):
        if is_scored and len(tops) > 1:
            unseen = [top for top in tops if not top.lower().startswith("train")]
            others = [e.name for e, parts in folders.items() if parts and parts[0] not in unseen]
            notes += left_out(others, "images of the training split are left out")
            folders = {e: parts for e, parts in folders.items() if not parts or parts[0] in unseen}
        folders = {entry: parts[1:] for entry, parts in folders.items()}
    labels = ["".join(parts[:1]) for parts in folders.values()]
    # One folder that is no class, such as images/, says nothing about its images.
    if len(set(filter(None, labels))) < 2:
        labels = [""] * len(labels)
    return UserLabels(ImageSet(listing.root.name, tuple(folders), notes), labels, True)


def _wrappers(folders: Sequence[Sequence[str]]) -> set[str]:
    tops = {parts[0] for parts in folders}
    are_splits = all(VALIDATION.fullmatch(top) or OTHER_SPLIT.fullmatch(top) for top in tops)
    return tops if are_splits or len(tops) == 1 else set()
