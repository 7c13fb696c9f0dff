"""The file that lists a model's classes, in the order of its outputs."""

import json
import re
from pathlib import Path

from bitsweep.support.errors import BitsweepError
from bitsweep.support.text import read_typed_text

_MOST_BYTES = 2**24
_NUMBERED = re.compile(r"(\d{1,9})\s*[\s:,;]\s*(.+)")


def read_class_names(path: Path) -> tuple[str, ...]:
    """A name on each line, perhaps after its index; or JSON, as a list or by index."""
    if not path.is_file():
        raise BitsweepError(f"task.classes: {path} does not exist. Give a file, or a list.")
    if path.stat().st_size > _MOST_BYTES:
        raise BitsweepError(f"task.classes: {path} passes the limit of {_MOST_BYTES >> 20} MiB.")
    text = read_typed_text(path).strip("\ufeff\x1a")
    if not (names := _from_json(text, path) if path.suffix.lower() == ".json" else _listed(text)):
        raise BitsweepError(f"task.classes: {path} is empty. Write one name on each line.")
    return tuple(names)


def _listed(text: str) -> list[str]:
    lines = [line for line in map(str.strip, text.splitlines()) if line and line[:2] != "# "]
    numbered = {int(match[1]): match[2] for match in map(_NUMBERED.fullmatch, lines) if match}
    is_numbered = sorted(numbered) == list(range(len(lines)))
    return [numbered[index] for index in range(len(lines))] if is_numbered else lines


def _from_json(text: str, path: Path) -> list[str]:
    try:
        names = json.loads(text)
        if isinstance(names, dict):
            by_index = {str(index): name for name, index in names.items()} | names
            names = [by_index[str(index)] for index in range(len(names))]
        if isinstance(names, list) and all(isinstance(each, str | int) for each in names):
            return list(map(str, names))
    except (ValueError, KeyError, RecursionError):
        pass
    raise BitsweepError(
        f"task.classes: {path} must hold a JSON list of names, or an object that pairs the "
        "names with the indices from 0."
    )
