"""COCO's JSON, streamed: only each image's name and each box's numbers are kept."""

import codecs
import json
import math
import os
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import ijson
import numpy as np

from bitsweep.data.annotated.annotated_set import AnnotatedSet, Truth, is_alike
from bitsweep.data.images.decoding import orientation_of
from bitsweep.data.images.image_set import Entry, left_out
from bitsweep.data.images.orientation import upright_corners
from bitsweep.data.images.split_names import VALIDATION
from bitsweep.support.errors import BitsweepError

_OTHER_KINDS = ("captions", "person_keypoints", "panoptic", "stuff")
_COLUMNS = 6
"""The category, whether it is a crowd, and COCO's x, y, width and height."""
_OVERHANG = 0.02
"""The share of a side by which a box may reach out of the image that it was drawn on."""


class _Listed(NamedTuple):
    id: str
    size: tuple[int, int] | None


@dataclass(frozen=True)
class CocoSet(AnnotatedSet):
    """`listed` are the images that are present, by path, and `image_ids` those of all images."""

    listed: Mapping[str, _Listed] = field(default_factory=dict)
    image_ids: frozenset[str] = frozenset()

    def has_boxes(self, entries: Iterable[Entry]) -> bool:
        return any(image.id in self._boxes for image in self.listed.values())

    def fits(self, entry: Entry, size: tuple[int, int]) -> bool:
        return is_alike(size, self.listed[entry.path].size or size) or self._is_stored(entry, size)

    def boxes(self, entry: Entry, size: tuple[int, int]) -> Truth:
        listed = self.listed[entry.path]
        rows, stated = self._rows(listed.id), listed.size or size
        corners = np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:]])
        if self._is_stored(entry, size):
            as_stored, as_shown = corners / (stated * 2), corners / (stated[::-1] * 2)
            # Some tools state the stored size, though they showed the photograph upright.
            was_shown = as_shown.max(initial=0) <= 1 + _OVERHANG < as_stored.max(initial=0)
            shares = as_shown if was_shown else upright_corners(as_stored, orientation_of(entry))
            corners = shares * (size * 2)
        else:
            corners = corners * np.divide(size * 2, stated * 2)
        return Truth(corners, rows[:, 0].astype(int), rows[:, 1] > 0)

    def first_is_unused(self) -> bool:
        is_used = any((self._rows(id)[:, 0] == 0).any() for id in self._boxes)
        return min(self.categories) == 0 and bool(self._boxes) and not is_used

    def stray_boxes(self, entries: Iterable[Entry]) -> tuple[str, ...]:
        unknown = [id for id in self._boxes if id not in self.image_ids]
        ids = [repr(id) for id in unknown for _ in self._rows(id)]
        return left_out(ids, "boxes have the image_id of no image and are left out")

    def _is_stored(self, entry: Entry, size: tuple[int, int]) -> bool:
        """Whether the stated size is that of a turned photograph before it is made upright."""
        stated = self.listed[entry.path].size or size
        is_turned = not is_alike(size, stated) and is_alike(size[::-1], stated)
        return is_turned and orientation_of(entry).swaps_axes

    def _rows(self, image_id: str) -> np.ndarray:
        return np.reshape(self._boxes.get(image_id, ()), (-1, _COLUMNS))

    @cached_property
    def _boxes(self) -> "dict[str, array[float]]":
        """The numbers of each image's boxes, by its id."""
        boxes: dict[str, array[float]] = {}
        file = Path(self.described_in or "")
        for index, item in enumerate(_items(file, "annotations")):
            with _naming(file, "annotations", index, "image_id, category_id and bbox [x, y, w, h]"):
                x, y, width, height = box = [float(value) for value in item["bbox"]]
                if not math.isfinite(x + y + width + height) or min(width, height) < 0:
                    raise ValueError(f"its bbox is {box}")
                is_crowd = str(item.get("iscrowd")).lower() in ("1", "1.0", "true")
                numbers = boxes.setdefault(_id(item["image_id"]), array("d"))
                numbers.extend((int(item["category_id"]), is_crowd, *box))
        return boxes


def find_coco(root: Path) -> CocoSet | None:
    """`root` is a data set's folder, or that of its images."""
    inside = [
        root,
        *(child for child in root.iterdir() if child.is_dir() and _may_hold_json(child)),
    ]
    above = [
        parent / name for parent in root.parents[:2] for name in ("annotations", "Annotations")
    ]
    if files := _coco_files(inside):
        scored = [file for file in files if VALIDATION.search(str(file.relative_to(root)))] or files
        return read_coco(_only(scored, root))
    beside = [file for file in _coco_files(above) if root.name.lower() in file.stem.lower()]
    if not beside and root.name.lower() == "images":
        beside = _coco_files([root.parent, *above[:2]])
        beside = [file for file in beside if VALIDATION.search(file.name)] or beside
    return read_coco(_only(beside, root), root) if beside else None


def read_coco(file: Path, folder: Path | None = None) -> CocoSet:
    """Without a `folder`, the images are looked for where the usual layouts have them."""
    listed: dict[str, _Listed] = {}
    for index, item in enumerate(_items(file, "images")):
        with _naming(file, "images", index, "id and file_name"):
            size = int(item.get("width") or 0), int(item.get("height") or 0)
            name = item["file_name"].strip().replace("\\", "/")
            if name in listed:
                raise ValueError(f"{name} is listed twice")
            listed[name] = _Listed(_id(item["id"]), size if min(size) > 0 else None)
    if not listed:
        raise BitsweepError(f"{file} has no list `images`. Give COCO's annotations, not results.")
    image_ids = frozenset(image.id for image in listed.values())
    if len(image_ids) < len(listed):
        raise BitsweepError(f"{file} gives several images one id. Give each its own.")
    categories, parents = {}, {}
    for index, item in enumerate(_items(file, "categories")):
        with _naming(file, "categories", index, "a whole id and a name"):
            categories[int(item["id"])] = str(item["name"]).strip()
            parents[int(item["id"])] = str(item.get("supercategory")).strip()
    if not categories:
        raise BitsweepError(f"{file} has no list `categories`. Add each class's id and name.")
    folder = folder or _image_folder(file, list(listed))
    paths = {name: _located(folder, name) for name in listed}
    missing = [name for name, path in paths.items() if not path]
    if len(missing) == len(listed):
        raise BitsweepError(
            f"None of the images of {file}, such as {missing[0]}, is in {folder}. Put them beside "
            "it, or in a folder beside its own."
        )
    found = {path: listed[name] for name, path in paths.items() if path}
    if len(found) + len(missing) < len(listed):
        raise BitsweepError(f"{file} lists images of one name in folders that {folder} lacks.")
    return CocoSet(
        file.parent.name if file.name.startswith("_") else file.name,
        tuple(map(Entry, sorted(found))),
        left_out(missing, f"images of {file.name} are not in {folder.name} and are left out"),
        categories=dict(sorted(categories.items())),
        described_in=file,
        first_is_supercategory=_first_is_supercategory(categories, parents),
        listed=found,
        image_ids=image_ids,
    )


def _first_is_supercategory(names: Mapping[int, str], parents: Mapping[int, str]) -> bool:
    first = min(names)
    others = {parent for number, parent in parents.items() if number != first}
    return others == {names[first]} and parents[first] != names[first]


def _id(value: object) -> str:
    """Tools write one id as 7, 7.0 or "7"."""
    return str(value).removesuffix(".0")


def _items(file: Path, key: str) -> Iterator[Any]:
    with open(file, "rb") as raw:
        stream: Any = codecs.EncodedFile(raw, "utf-8", json.detect_encoding(raw.peek(4)))
        try:
            yield from ijson.items(stream, f"{key}.item", use_float=True)
        except (ijson.JSONError, UnicodeError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise BitsweepError(
                f"{file} is no valid JSON in Unicode ({cause}). Export it again."
            ) from error


@contextmanager
def _naming(file: Path, key: str, index: int, needs: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise BitsweepError(
            f"{file}: item {index + 1} of `{key}` cannot be read ({cause}). Each needs {needs}."
        ) from error


def _may_hold_json(folder: Path) -> bool:
    return folder.name.lower() == "annotations" or bool(VALIDATION.search(folder.name))


def _coco_files(folders: Iterable[Path]) -> list[Path]:
    def is_coco(file: Path) -> bool:
        try:
            first = next(_items(file, "images"), None)
        except BitsweepError:
            if "instances" in file.name or "coco" in file.name:
                raise
            return False
        return isinstance(first, dict) and "file_name" in first

    files = sorted(file for folder in folders for file in folder.glob("*.[jJ][sS][oO][nN]"))
    wanted = (file for file in files if not file.name.startswith((".", *_OTHER_KINDS)))
    return list(filter(is_coco, wanted))


def _only(files: Sequence[Path], root: Path) -> Path:
    if len(files) > 1:
        raise BitsweepError(f"{root} has both {files[0]} and {files[1]}. Give one of the files.")
    return files[0]


def _located(folder: Path, name: str) -> str | None:
    """Some tools write the path that the image had on the annotator's computer."""
    paths = (os.path.join(folder, relative) for relative in (name, os.path.basename(name)))
    return next((os.path.normpath(path) for path in paths if os.path.isfile(path)), None)


def _image_folder(file: Path, names: Sequence[str]) -> Path:
    """Splits can number their images alike, so the folder's name counts too."""
    home, words = file.parent, file.stem.lower()
    folders = [home]
    for base in (home, home.parent) if "annotation" in home.name.lower() else (home,):
        folders += [base, *sorted(base.glob("*/")), *sorted(base.glob("[iI]mages/*/"))]

    # Trying every name in every folder would be quadratic for a folder of frames for each video.
    by_first_part: dict[str, list[str]] = {}
    for name in names:
        for part in {os.path.normpath(name).partition("/")[0], os.path.basename(name)}:
            by_first_part.setdefault(part.casefold(), []).append(name)

    def evidence(folder: Path) -> tuple[bool, bool, bool]:
        parts = ["", "..", *(path.name.casefold() for path in folder.glob("*"))]
        likely = (name for part in parts for name in by_first_part.get(part, ()))
        has_any = any(_located(folder, name) for name in likely)
        is_named = folder.name.lower() in words or bool(
            VALIDATION.search(folder.name) and VALIDATION.search(words)
        )
        return has_any, is_named, folder == home

    ranks = {folder: evidence(folder) for folder in dict.fromkeys(folders)}
    highest = max(ranks.values())
    best = [folder for folder, rank in ranks.items() if rank == highest]
    if len({_located(folder, names[0]) for folder in best} - {None}) > 1:
        raise BitsweepError(
            f"The images of {file} could be those in {best[0]} or in {best[1]}. Put their "
            "folder's name into the file's, as in instances_FOLDER.json."
        )
    return best[0]
