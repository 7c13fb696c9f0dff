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

from bitsweep.data.annotated.annotated_set import AnnotatedSet, Truth
from bitsweep.data.images.image_set import Entry, left_out
from bitsweep.data.images.split_names import VALIDATION
from bitsweep.support.errors import BitsweepError

_OTHER_KINDS = ("captions", "person_keypoints", "panoptic", "stuff")
_COLUMNS = 7
"""The image, the category, whether it is a crowd, and COCO's x, y, width and height."""


class _Listed(NamedTuple):
    id: str
    size: tuple[int, int] | None


@dataclass(frozen=True)
class CocoSet(AnnotatedSet):
    listed: Mapping[str, _Listed] = field(default_factory=dict)

    def has_boxes(self, entries: Iterable[Entry]) -> bool:
        return len(self._table[1]) > 0

    def annotated_size(self, entry: Entry) -> tuple[int, int] | None:
        return self.listed[entry.path].size

    def boxes(self, entry: Entry, size: tuple[int, int]) -> Truth:
        numbers, table = self._table
        listed = self.listed[entry.path]
        rows = table[table[:, 0] == numbers[listed.id]]
        corners = np.hstack([rows[:, 3:5], rows[:, 3:5] + rows[:, 5:]])
        scale = np.divide(size * 2, (listed.size or size) * 2)
        return Truth(corners * scale, rows[:, 1].astype(int), rows[:, 2] > 0)

    @cached_property
    def _table(self) -> tuple[dict[str, int], np.ndarray]:
        """A number for each image's id, and a row for each box."""
        numbers = {each.id: number for number, each in enumerate(self.listed.values())}
        values, file = array("d"), Path(self.described_in or "")
        for index, item in enumerate(_items(file, "annotations")):
            with _naming(file, "annotations", index, "image_id, category_id and bbox [x, y, w, h]"):
                x, y, width, height = box = [float(each) for each in item["bbox"]]
                if not math.isfinite(x + y + width + height) or min(width, height) < 0:
                    raise ValueError(f"its bbox is {box}")
                is_crowd = str(item.get("iscrowd")).lower() in ("1", "1.0", "true")
                if (number := numbers.get(_id(item["image_id"]))) is not None:
                    values.extend((number, int(item["category_id"]), is_crowd, *box))
        return numbers, np.frombuffer(values).reshape(-1, _COLUMNS)


def find_coco(root: Path) -> CocoSet | None:
    """`root` is a data set's folder, or that of its images."""
    inside = [root, *(each for each in root.iterdir() if each.is_dir() and _may_hold_json(each))]
    above = [each / name for each in root.parents[:2] for name in ("annotations", "Annotations")]
    if files := _coco_files(inside):
        scored = [each for each in files if VALIDATION.search(str(each.relative_to(root)))] or files
        return read_coco(_only(scored, root))
    beside = [each for each in _coco_files(above) if root.name.lower() in each.stem.lower()]
    if not beside and root.name.lower() == "images":
        beside = _coco_files([root.parent, *above[:2]])
        beside = [each for each in beside if VALIDATION.search(each.name)] or beside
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
    if len({each.id for each in listed.values()}) < len(listed):
        raise BitsweepError(f"{file} gives several images one id. Give each its own.")
    categories = {}
    for index, item in enumerate(_items(file, "categories")):
        with _naming(file, "categories", index, "a whole id and a name"):
            categories[int(item["id"])] = str(item["name"]).strip()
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
        listed=found,
    )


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
    wanted = (each for each in files if not each.name.startswith((".", *_OTHER_KINDS)))
    return list(filter(is_coco, wanted))


def _only(files: Sequence[Path], root: Path) -> Path:
    if len(files) > 1:
        raise BitsweepError(f"{root} has both {files[0]} and {files[1]}. Give one of the files.")
    return files[0]


def _located(folder: Path, name: str) -> str | None:
    """Some tools write the path that the image had on the annotator's computer."""
    paths = (os.path.join(folder, each) for each in (name, os.path.basename(name)))
    return next((os.path.normpath(path) for path in paths if os.path.isfile(path)), None)


def _image_folder(file: Path, names: Sequence[str]) -> Path:
    """Splits can number their images alike, so the folder's name counts too."""
    own, words = file.parent, file.stem.lower()
    folders = [own]
    for base in (own, own.parent) if "annotation" in own.name.lower() else (own,):
        folders += [base, *sorted(base.glob("*/")), *sorted(base.glob("[iI]mages/*/"))]

    def evidence(folder: Path) -> tuple[bool, bool, bool]:
        has_any = any(_located(folder, name) for name in names)
        is_named = folder.name.lower() in words or bool(
            VALIDATION.search(folder.name) and VALIDATION.search(words)
        )
        return has_any, is_named, folder == own

    ranks = {folder: evidence(folder) for folder in dict.fromkeys(folders)}
    best = [folder for folder, rank in ranks.items() if rank == max(ranks.values())]
    if len({_located(folder, names[0]) for folder in best} - {None}) > 1:
        raise BitsweepError(
            f"The images of {file} could be those in {best[0]} or in {best[1]}. Put their "
            "folder's name into the file's, as in instances_FOLDER.json."
        )
    return best[0]
