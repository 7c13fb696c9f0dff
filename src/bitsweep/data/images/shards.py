"""Shards that hold an integer beside each image: Hugging Face's parquet, and WebDataset's tar."""

import json
import re
from collections.abc import Sequence
from typing import Any

from bitsweep.data.images.class_folders import label_in_name
from bitsweep.data.images.classes import WNID, class_indices, index_of, require_index
from bitsweep.data.images.image_set import Entry, ImageSet, left_out
from bitsweep.data.images.label_table import lines_of
from bitsweep.data.images.listing import Listing, text_of
from bitsweep.data.images.storage import naming_damage
from bitsweep.support.errors import BitsweepError

_CLASS_LIST = "classes.txt"
_SHARD_OF = re.compile(r"-\d+-of-(\d+)")


def read_parquet(listing: Listing) -> ImageSet | None:
    if not (tables := listing.tables):
        return None
    entries: list[Entry] = []
    for table in tables:
        rows, names = rows_of(table.path)
        entries += rows
    total = int(match[1]) if (match := _SHARD_OF.search(tables[0].base_name)) else 0
    notes: tuple[str, ...] = (
        (f"only {len(tables)} of {total} shards are present",) if len(tables) < total else ()
    )
    notes += left_out(
        [image.name for image in listing.images], "images beside the tables are left out"
    )
    if unlabelled := [entry.name for entry in entries if entry.label is None]:
        notes = (*notes, *left_out(unlabelled, "have no label in a column `label`"))
        entries = [entry for entry in entries if entry.label is not None] or entries
    return ImageSet(listing.root.name, _in_imagenet_numbers(listing, entries, names), notes)


def rows_of(path: str, with_labels: bool = True) -> tuple[list[Entry], list[str]]:
    """A parquet file's rows, and the names of its classes if it gives them."""
    from pyarrow import parquet

    with naming_damage(path):
        file = parquet.ParquetFile(path)
        columns = {file.schema.column(index).path for index in range(len(file.schema))}
        if "image.bytes" not in columns:
            raise BitsweepError(f"{path} has no column `image` with the images' `bytes` in it.")
        wanted = {"image.path", "label"} if with_labels else {"image.path"}
        rows = file.read(sorted(columns & wanted)).to_pylist()
        described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    entries = []
    for index, row in enumerate(rows or [{}] * file.metadata.num_rows):
        name = (row.get("image") or {}).get("path") or f"row {index}"
        entries.append(Entry(path, _as_label(row.get("label"), path), member=name, offset=index))
    return entries, described.get("info", {}).get("features", {}).get("label", {}).get("names", [])


def _as_label(value: Any, where: str) -> int | None:
    if value is not None and not re.fullmatch(r"-?[0-9]+", str(value).strip()):
        raise BitsweepError(f"{where}: the label {str(value)[:40]!r} is not a class index.")
    return None if value is None else int(value)


def read_webdataset(listing: Listing) -> ImageSet | None:
    def sample(entry: Entry) -> str:
        return entry.name.rpartition(".")[0]

    labels = {sample(file): _as_label(text_of(file), file.name) for file in listing.ending(".cls")}
    if not labels:
        return None
    images = {sample(image): image for image in listing.images}
    entries = [image._replace(label=labels[key]) for key, image in images.items() if key in labels]
    notes = left_out(sorted(images.keys() - labels.keys()), "have no label")
    notes += left_out(sorted(labels.keys() - images.keys()), "labels have no image")
    return ImageSet(listing.root.name, _in_imagenet_numbers(listing, entries, []), notes)


def _in_imagenet_numbers(
    listing: Listing, entries: Sequence[Entry], names: Sequence[str]
) -> tuple[Entry, ...]:
    """A subset may be numbered afresh from 0, and then only its own class list can be trusted."""
    labels = {entry.label for entry in entries if entry.label is not None}
    if not labels:
        return tuple(entries)
    if min(labels) < 0:
        raise BitsweepError(
            f"{listing.root} has negative labels, as the test split does. Give the validation one."
        )
    file = (listing if listing.root.is_dir() else listing.with_neighbours()).named(_CLASS_LIST)
    if file:
        names = [line for _, line in lines_of(file) if WNID.search(line)]
    wnids = [match[0] for name in names if (match := WNID.search(name))]
    if file or (wnids and len(wnids) == len(names)):
        where = file.name if file else listing.root
        if max(labels) >= len(wnids):
            raise BitsweepError(f"{where} names {len(wnids)} wnids, but a label is {max(labels)}.")
        entries = [entry.labelled(index_of(wnids[entry.label or 0], where)) for entry in entries]
    elif not _is_imagenets(entries, len(names), len(labels), max(labels)):
        raise BitsweepError(
            f"The labels in {listing.root} seem to be a subset's own numbers, not ImageNet's. Put "
            f"a {_CLASS_LIST} beside the shards, with the wnid of label 0, 1, ... on each line."
        )
    for entry in entries:
        require_index(entry.label or 0, entry.member, entry.validation_number, entry.path)
    return tuple(entries)


def _is_imagenets(entries: Sequence[Entry], named: int, distinct: int, highest: int) -> bool:
    told = [label == e.label for e in entries if (label := label_in_name(e)) is not None]
    if told:
        return all(told)
    if named:
        return named == len(class_indices())
    return distinct == len(class_indices()) or distinct <= highest
