"""Which paths are tables of texts, and which of a folder's files score and calibrate."""

import os
import re
from pathlib import Path

from bitsweep.data.images.listing import IMAGES
from bitsweep.data.images.storage import ARCHIVES
from bitsweep.support.errors import BitsweepError

_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
_VALIDATION, _TEST, _TRAIN = (
    re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
    for words in ("dev|val|valid|validation|eval", "test|testing", "train|training")
)
_SHARD = re.compile(r"-?\d+(-of-\d+[^/]*)?\.\w+$")


def is_text_table(path: str) -> bool:
    """A table, or a folder that holds tables and no images."""
    tables = _tables_in(Path(path)) if os.path.isdir(path) else [Path(path)]
    return bool(tables) and _is_table(tables[0]) and not _has_images(tables[0])


def scored_files(path: str) -> list[Path]:
    """Of a folder, the validation split, or else the test split, or else its only table."""
    if not os.path.isdir(path):
        return [Path(path)]
    named = _named(path, _VALIDATION) or _named(path, _TEST)
    return _one_table(path, named or _tables_in(Path(path)))


def training_files(path: str) -> list[Path]:
    """Those of a folder's training split, if it has one beside the split that is scored."""
    if not os.path.isdir(path):
        return []
    others = {*_named(path, _VALIDATION), *_named(path, _TEST)}
    training = [table for table in _named(path, _TRAIN) if table not in others]
    return _one_table(path, training) if others and training else []


def calibrating_files(path: str) -> list[Path]:
    return training_files(path) or scored_files(path)


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLES


def _tables_in(folder: Path) -> list[Path]:
    tables: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        # Two levels hold the hub's layouts, such as data/train/0000.parquet.
        is_deep = len(Path(parent).relative_to(folder).parts) >= 2
        visible = sorted(name for name in names if not name.startswith("."))
        if any(name.lower().endswith(IMAGES) for name in visible):
            return []
        if any(name.lower().endswith(ARCHIVES) for name in visible) or (is_deep and folders):
            return []
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        tables += filter(_is_table, (Path(parent, name) for name in visible))
    return tables


def _has_images(table: Path) -> bool:
    """A parquet file that cannot be read is left to the reader of images, which says why."""
    if table.suffix.lower() != ".parquet":
        return False
    from pyarrow import parquet, types

    try:
        schema = parquet.read_schema(table)
    except (OSError, ValueError):
        return True
    kinds = [getattr(column.type, "value_type", column.type) for column in schema]
    has_text = any(types.is_string(kind) or types.is_large_string(kind) for kind in kinds)
    return "image" in schema.names or not has_text


def _named(folder: str, split: re.Pattern[str]) -> list[Path]:
    return [
        table for table in _tables_in(Path(folder)) if split.search(str(table.relative_to(folder)))
    ]


def _one_table(folder: str, files: list[Path]) -> list[Path]:
    """It may come in numbered shards."""
    tables = list({_SHARD.sub("", str(table)): table for table in files}.values())
    if len(tables) > 1:
        first, second = (table.relative_to(folder) for table in tables[:2])
        raise BitsweepError(f"{folder} holds both {first} and {second}. Name the file to use.")
    return files
