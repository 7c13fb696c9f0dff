"""Writing outputs whole or not at all, and the common form of JSON results."""

from __future__ import annotations

import codecs
import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from bitsweep.errors import BitsweepError
from bitsweep.hardware import describe_hardware

FORMAT = 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_LIBRARIES = (
    *("bitsweep", "apache-tvm", "onnx", "onnxruntime", "openvino"),
    *("numpy", "pillow", "timm", "torch", "torchvision", "transformers"),
)


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a path to write, with the same suffix, and move it into place on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.stem}.{os.getpid()}.partial{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_typed_text(path: Path) -> str:
    return decode_typed_text(path.read_bytes())


def decode_typed_text(data: bytes) -> str:
    """What a person saved: UTF-8 or UTF-16, with or without a mark, or Windows text."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(map(csv_cell, row) for row in rows)
    write_text(path, text.getvalue())


def csv_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


@cache
def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def write_result(path: Path, settings: Mapping[str, Any], result: Mapping[str, Any]) -> None:
    document = {
        "format": FORMAT,
        "settings": settings,
        "hardware": describe_hardware(),
        "versions": {name: installed_version(name) for name in _LIBRARIES},
        **result,
    }
    write_text(path, json.dumps(document, indent=1) + "\n")


def read_result(path: Path) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        version = document["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise BitsweepError(f"{path} is damaged. Delete it and run the sweep again.") from error
    if version != FORMAT:
        raise BitsweepError(f"{path} has format {version}, which needs a newer bitsweep.")
    return document


def record_files(place: Path) -> list[Path]:
    """The tuning records that a path names: a file, or a tuning, results or project folder."""
    if place.is_file():
        return [place]
    for folder in (place, place / "tuning", place / "results/tuning"):
        if files := sorted(folder.glob("[!.]*.[jJ][sS][oO][nN][lL]")):
            return files
    problem = "holds no tuning records" if place.exists() else "does not exist"
    raise BitsweepError(f"{place} {problem}. Name the results/tuning folder of a tuned sweep.")


def verdicts_file(records: Path) -> Path:
    """Where the whole-model comparisons of a file of tuning records lie."""
    return records.with_suffix(".verdicts")


def cache_folder() -> Path:
    """For downloads, which every results folder shares."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bitsweep"


def fingerprint(path: Path) -> str:
    """Changes when a file is replaced, without reading it."""
    if not path.exists():
        return "missing"
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"
