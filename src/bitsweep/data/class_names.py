"""The file that lists a model's classes, in the order of its outputs."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from bitsweep.support.errors import BitsweepError
from bitsweep.support.text import read_typed_text

NAME_LISTS = ("classes.txt", "obj.names")
_MOST_BYTES = 2**24
_NUMBERED = re.compile(r"(\d{1,9})\s*[\s:,;]\s*(.+)")
_PLACEHOLDER = re.compile(r"(?:label|class)?[\s_-]?(0|[1-9][0-9]*)", re.IGNORECASE)


def read_class_names(path: Path, key: str = "task.classes") -> tuple[str, ...]:
    """A name on each line, perhaps after its index; or JSON, as a list or by index.

    `key` says in an error what named the file.
    """
    where = f"{key}: {path}"
    if not path.is_file():
        raise BitsweepError(f"{where} does not exist. Give a file, or a list.")
    if path.stat().st_size > _MOST_BYTES:
        raise BitsweepError(f"{where} passes the limit of {_MOST_BYTES >> 20} MiB.")
    text = read_typed_text(path).strip("\ufeff\x1a")
    if not (names := _from_json(text, where) if path.suffix.lower() == ".json" else _listed(text)):
        raise BitsweepError(f"{where} is empty. Write one name on each line.")
    return tuple(names)


def nearest_class_names(folders: Iterable[Path]) -> tuple[str, ...]:
    """Those of the first of the folders that has a list, if one has."""
    files = (folder / name for folder in folders for name in NAME_LISTS)
    file = next(filter(Path.is_file, files), None)
    return read_class_names(file, "The data's classes") if file else ()


def are_placeholders(names: Sequence[str]) -> bool:
    """Whether the names only count the outputs, as LABEL_0, LABEL_1 do. No names do too."""
    matches = enumerate(map(_PLACEHOLDER.fullmatch, names))
    return all(match and match[1] == str(index) for index, match in matches)


def _listed(text: str) -> list[str]:
    lines = [line for line in map(str.strip, text.splitlines()) if line and line[:2] != "# "]
    numbered = {int(match[1]): match[2] for match in map(_NUMBERED.fullmatch, lines) if match}
    is_numbered = sorted(numbered) == list(range(len(lines)))
    return [numbered[index] for index in range(len(lines))] if is_numbered else lines


def _from_json(text: str, where: str) -> list[str]:
    try:
        names = json.loads(text)
        if isinstance(names, dict):
            # Names may be numbers too, so the values tell which side holds the indices.
            swapped = {str(index): name for name, index in names.items()}
            are_indices = all(isinstance(value, int) for value in names.values())
            is_by_name = are_indices and swapped.keys() == set(map(str, range(len(names))))
            by_index = swapped if is_by_name or "0" not in names else names
            names = [by_index[str(index)] for index in range(len(names))]
        if isinstance(names, list) and all(isinstance(name, str | int) for name in names):
            return list(map(str, names))
    except (ValueError, KeyError, RecursionError):
        pass
    raise BitsweepError(
        f"{where} must hold a JSON list of names, or an object that pairs the names "
        "with the indices from 0."
    )
