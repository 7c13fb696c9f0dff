"""The files that a user's code really imported and read, which its text alone may not show."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_NO_FILES = ("/proc", "/sys", "/dev")

_modules_before: set[str] | None = None
_imported: set[str] = set()
_read: set[str] = set()
_written: set[str] = set()
_depth = 0


@contextmanager
def watching() -> Iterator[None]:
    """Around a call of the user's code."""
    global _modules_before, _depth
    before = set(sys.modules)
    if _modules_before is None:
        _modules_before = before
        sys.addaudithook(_note_opened_file)
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        _imported.update(set(sys.modules) - before)


def used_files() -> list[str]:
    """Relative where they lie in the current folder, so that it can be moved."""
    if _modules_before is None:
        return []
    # A function may import when it is called, long after its module was.
    later = _module_files(set(sys.modules) - _modules_before)
    opened = {path for path in (*later, *(_read - _written)) if not is_installed(path)}
    files = {path for path in opened | _module_files(_imported) if _can_change(path)}
    here = os.getcwd()
    return sorted(os.path.relpath(path) if _is_under(path, [here]) else path for path in files)


def is_installed(path: str) -> bool:
    """Part of Python, of bitsweep or of an installed package, rather than a user's own file."""
    return _is_under(os.path.realpath(path), _installations())


@cache
def _installations() -> list[str]:
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return [_PACKAGE, *map(os.path.realpath, folders)]


def _is_under(path: str, folders: Iterable[str]) -> bool:
    return path.startswith(tuple(os.path.join(folder, "") for folder in folders))


def _can_change(path: str) -> bool:
    is_derived = path.endswith(".pyc") or _is_under(path, [_PACKAGE, *_NO_FILES])
    return os.path.isfile(path) and not is_derived


def _module_files(names: Iterable[str]) -> set[str]:
    # Some modules import more when they are asked for an attribute that they lack.
    files = (
        getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        for name in names
        if name.partition(".")[0] not in sys.stdlib_module_names
    )
    return {os.path.abspath(file) for file in files if isinstance(file, str)}


def _note_opened_file(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _depth and not isinstance(arguments[0], int):
        path, _, flags = arguments
        is_written = flags & (os.O_WRONLY | os.O_RDWR)
        (_written if is_written else _read).add(os.path.abspath(os.fsdecode(path)))
