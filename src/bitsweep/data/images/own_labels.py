"""Images with labels of their owner's choice: in a list, in shards, or as folders' names."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bitsweep.data.class_names import NAME_LISTS, nearest_class_names
from bitsweep.data.delimited import Table, parse_table, title_key
from bitsweep.data.images.image_set import Entry, ImageSet, left_out
from bitsweep.data.images.label_list import joined
from bitsweep.data.images.label_rows import as_path, key_of
from bitsweep.data.images.leftovers import unread_files, unused_labels
from bitsweep.data.images.listing import IMAGES, Listing, list_files, text_of
from bitsweep.data.images.shards import rows_of
from bitsweep.data.images.split_names import OTHER_SPLIT, VALIDATION
from bitsweep.data.labels import LABEL_TITLES, UnusableLabels

_LISTS = [
    f"{stem}.{suffix}"
    for stem in ("val", "val_map", "valid", "validation", "labels", "metadata", "test", "train")
    for suffix in ("csv", "tsv", "txt")
]
_NAME_TITLES = ("file", "filename", "filepath", "path", "image", "imagepath", "imageid", "id")
_SPACED = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, IMAGES))})|\S+)[\s,;|]+(.+)", re.IGNORECASE)


class OwnLabels(NamedTuple):
    """`labels` has one for each image, which is empty where the data gives none.

    `listed` are the classes' names, in the order of their indices, if the data has such a list.
    """

    images: ImageSet
    labels: list[str]
    are_folders: bool = False
    listed: tuple[str, ...] = ()


def read_own_labels(path: str, is_scored: bool) -> OwnLabels | None:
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
    beside = [each for each in listing.root.parent.glob("*.*") if each.name.lower() in wanted]
    outside = Listing(listing.root, tuple(Entry(str(each)) for each in beside if each.is_file()))
    found = (where.named(name) for where in (listing, outside) for name in wanted)
    return list(dict.fromkeys(filter(None, found)))


def _from_shards(listing: Listing) -> OwnLabels | None:
    labels: dict[Entry, str] = {}
    names: list[str] = []
    for table in listing.tables:
        rows, names = rows_of(table.path)
        named: dict[int | None, str] = {None: "", **dict(enumerate(names))}
        labels |= {row._replace(label=None): named.get(row.label, str(row.label)) for row in rows}
    if files := {each.name.rpartition(".")[0]: each for each in listing.ending(".cls")}:
        for image in listing.images:
            file = files.get(image.name.rpartition(".")[0])
            labels[image] = text_of(file).strip() if file else ""
    if not labels:
        return None
    images = ImageSet(listing.root.name, tuple(labels))
    return OwnLabels(images, list(labels.values()), listed=tuple(names))


def _from_list(listing: Listing) -> OwnLabels | None:
    keys = {key_of(image.name) for image in listing.images}
    for file in label_files(listing):
        text = text_of(file)
        # Another split's list, or one of the classes' names, may have any form.
        words = {*text.split(), *re.split(r'[\r\n\t,;|"]', text)}
        if keys.isdisjoint(key_of(as_path(word)) for word in words):
            continue
        if not (pairs := _pairs(parse_table(text, file.name, _is_title), keys, file.name)):
            continue
        names = {label: index for index, label in enumerate(dict.fromkeys(p[1] for p in pairs))}
        images = joined(listing, file, [Entry(name, names[label]) for name, label in pairs])
        entries = tuple(each._replace(label=None) for each in images.entries)
        spellings = list(names)
        labels = [spellings[each.label or 0] for each in images.entries]
        return OwnLabels(replace(images, entries=entries), labels)
    return None


def _is_title(cell: str) -> bool:
    return title_key(cell) in (*LABEL_TITLES, *_NAME_TITLES)


def _pairs(table: Table, keys: set[str], where: str) -> list[tuple[str, str]]:
    """Each row's image and label. A list of paths alone gives none."""
    titles, rows = [title_key(each) for each in table.header], [row.cells for row in table.rows]
    if rows and len(rows[0]) == 1:
        spaced = (_SPACED.fullmatch(row[0]) for row in rows if not _is_image(row[0]))
        titles, rows = [], [[each.strip("\"'") for each in m.groups()] for m in spaced if m]
    columns = list(zip(*rows, strict=True))
    # A running number may be some image's name too, so a suffix counts for more.
    ranks = [
        (sum(1 + _is_image(cell) for cell in cells if key_of(as_path(cell)) in keys), len({*cells}))
        for cells in columns
    ]
    label = next((titles.index(each) for each in LABEL_TITLES if each in titles), None)
    others = [index for index in range(len(columns)) if index != label]
    if len(columns) < 2 or not ranks[name := max(others, key=ranks.__getitem__)][0]:
        return []
    if label is None and len(others) > 2:
        raise UnusableLabels(
            f"It is not clear which column of {where} holds the labels. Call it `label`."
        )
    label = next(index for index in others if index != name) if label is None else label
    named = [(as_path(row[name]), row[label]) for row in rows]
    return [pair for pair in named if _is_image(pair[0]) or key_of(pair[0]) in keys]


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGES)


def _from_folders(listing: Listing, is_scored: bool) -> OwnLabels:
    """An image's class is its first folder, below those that only wrap the data or split it."""
    folders = {each: listing.relative(each.name).split("/")[:-1] for each in listing.images}
    notes = unused_labels(listing)
    while tops := _wrappers([parts for parts in folders.values() if parts]):
        if is_scored and len(tops) > 1:
            unseen = [top for top in tops if not top.lower().startswith("train")]
            others = [e.name for e, parts in folders.items() if parts and parts[0] not in unseen]
            notes += left_out(others, "images of the training split are left out")
            folders = {e: parts for e, parts in folders.items() if not parts or parts[0] in unseen}
        folders = {each: parts[1:] for each, parts in folders.items()}
    labels = ["".join(parts[:1]) for parts in folders.values()]
    # One folder that is no class, such as images/, says nothing about its images.
    if len(set(filter(None, labels))) < 2:
        labels = [""] * len(labels)
    return OwnLabels(ImageSet(listing.root.name, tuple(folders), notes), labels, True)


def _wrappers(folders: Sequence[Sequence[str]]) -> set[str]:
    tops = {parts[0] for parts in folders}
    are_splits = all(VALIDATION.fullmatch(top) or OTHER_SPLIT.fullmatch(top) for top in tops)
    return tops if are_splits or len(tops) == 1 else set()
