"""A user's own Python, named by Hydra's `_target_` and found from the current folder."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path

from bitsweep.errors import BitsweepError
from bitsweep.steplog import last_line, log

_IMPORT = re.compile(r"^\s*(?:from ([\w.]+) import (\([^)]*\)|.*)|import ([\w.]+))", re.MULTILINE)
_PACKAGE = Path(__file__).resolve().parent


@contextmanager
def loading(target: str) -> Iterator[None]:
    """Around the import and call of a user's code, whose errors are theirs to read."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        yield
    except Exception as error:
        log.info("%s failed", target, exc_info=True)
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise BitsweepError(
            f"{target} could not be made: {type(cause).__name__}: {last_line(cause)}"
        ) from error


def imported_names(source: str) -> Iterator[str]:
    """Each module that the text imports, and each name that could be one."""
    for package, names, whole in _IMPORT.findall(source):
        yield whole or package
        yield from (f"{package.rstrip('.')}.{name}" for name in re.findall(r"\w+", names))


def code_state(settings: object) -> str:
    """Changes with the file behind any `_target_`, or the user's files that those import."""
    waiting = []
    for target in _targets(settings):
        if not (files := _files_along(target, [*sys.path, os.getcwd()])):
            raise BitsweepError(
                f"no Python module holds {target}. Write MODULE.NAME, where MODULE.py is in the "
                "current folder or installed."
            )
        waiting += files
    texts: dict[Path, bytes] = {}
    while waiting:
        if (path := waiting.pop()) not in texts:
            texts[path] = path.read_bytes()
            if "site-packages" not in path.parts and _PACKAGE not in path.parents:
                waiting += _own_imports(path, texts[path].decode(errors="replace"))
    return hashlib.sha256(b"".join(sorted(texts.values()))).hexdigest()[:16] if texts else ""


def _targets(settings: object) -> Iterator[str]:
    if isinstance(settings, Mapping):
        if "_target_" in settings:
            yield str(settings["_target_"])
        settings = list(settings.values())
    if isinstance(settings, list | tuple):
        for each in settings:
            yield from _targets(each)


def _own_imports(path: Path, source: str) -> Iterator[Path]:
    for name in imported_names(source):
        depth = len(name) - len(name.lstrip("."))
        top = next(each for each in path.parents if not (each / "__init__.py").exists())
        places = [str(path.parents[depth - 1])] if depth else [os.getcwd(), str(top)]
        yield from _files_along(name.lstrip("."), places)


def _files_along(dotted: str, places: list[str]) -> list[Path]:
    """The files that importing the name would run, found without running them."""
    files = []
    for part in dotted.split("."):
        if not part or not (spec := PathFinder.find_spec(part, places)):
            break
        if spec.origin:
            files.append(Path(spec.origin))
        places = list(spec.submodule_search_locations or ())
    return files
