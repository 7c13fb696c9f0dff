"""The file that lists a model's classes, in the order of its outputs."""

from pathlib import Path

from bitsweep.support.text import read_typed_text


def read_class_names(path: Path) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, read_typed_text(path).splitlines())))
