"""Outputs at paths that the user names. A file there is replaced only if it is as we wrote it.

A ledger for each folder lists the names and hashes that were written to it. The ledgers lie in
the cache, so that they litter no data set. Without one, a file counts as the user's.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from bitsweep.support.errors import ConfigError
from bitsweep.support.files import atomically, cache_folder, file_digest

_Ledger = dict[str, dict[str, str]]
"""By a file's name and then by each hash that it was written with: the set that it belongs to."""
_SCRATCH = ".bitsweep-partial"


def require_replaceable(
    outputs: Iterable[Path], option: str, inputs: Iterable[Path | str] = ()
) -> None:
    """Call it before any work. `option` is the one that named the outputs, such as --output."""
    read, ledger_of = {os.path.realpath(path) for path in inputs}, cache(_read_ledger)
    for path in outputs:
        if os.path.realpath(path) in read:
            raise ConfigError(f"{path} is an input too. Give {option} another path.")
        if os.path.lexists(path) and _set_of(path, ledger_of(path.parent)) is None:
            why = "was changed since bitsweep wrote it"
            if path.name not in ledger_of(path.parent):
                why = "exists, and bitsweep has no record of writing it"
            raise ConfigError(f"{path} {why}. Move or delete it, or give {option} another path.")


@contextmanager
def writing_owned(path: Path) -> Iterator[Path]:
    """As `atomically`, for a path that passed `require_replaceable`."""
    with atomically(path) as partial:
        yield partial
        _note(path, file_digest(partial), "")


@contextmanager
def writing_set(folder: Path, kind: str, option: str) -> Iterator[Path]:
    """Yields an empty folder. On success its files replace `folder`'s earlier set of this kind."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise ConfigError(f"{folder} is a file. Give {option} a folder.")
    is_new = not folder.exists()
    # A killed run may have left this.
    shutil.rmtree(scratch := folder / _SCRATCH, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        _move_set(scratch, folder, kind, option)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def owned_files(folder: Path, kind: str = "", without: Container[Path] = ()) -> list[Path]:
    """Those directly in the folder that belong to this kind of set, and are as we wrote them."""
    ledger = _read_ledger(folder)
    named = (folder / name for name, sets in ledger.items() if kind in sets.values())
    return [path for path in named if path not in without and _set_of(path, ledger) == kind]


def is_empty(folder: Path) -> bool:
    return not folder.is_dir() or not {*os.listdir(folder)} - {_SCRATCH}


def _move_set(scratch: Path, folder: Path, kind: str, option: str) -> None:
    made = {folder / path.relative_to(scratch): path for path in sorted(scratch.rglob("*"))}
    files = {path: source for path, source in made.items() if source.is_file()}
    require_replaceable((path for path in made if path in files or not path.is_dir()), option)
    for subfolder in {folder, *made.keys() - files.keys()}:
        for stale in owned_files(subfolder, kind, without=files):
            stale.unlink()
    for path, source in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        _note(path, file_digest(source), kind)
        source.replace(path)


def _set_of(path: Path, ledger: _Ledger) -> str | None:
    """None unless the file is as we wrote it."""
    if path.name not in ledger or path.is_symlink() or not path.is_file():
        return None
    return ledger[path.name].get(file_digest(path))


def _ledger_path(folder: Path) -> Path:
    name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
    return cache_folder() / "written" / f"{name}.jsonl"


def _read_ledger(folder: Path) -> _Ledger:
    ledger: _Ledger = {}
    with suppress(OSError):
        for line in _ledger_path(folder).read_bytes().split(b"\n"):
            with suppress(ValueError):
                name, digest, kind = json.loads(line)
                ledger.setdefault(name, {})[digest] = kind
    return ledger


def _note(path: Path, digest: str, kind: str) -> None:
    """Comes before the file is moved into place, so that a kill leaves none without an entry."""
    # With a read-only cache the output is still wanted. It only cannot be replaced later.
    with suppress(OSError):
        ledger = _ledger_path(path.parent)
        ledger.parent.mkdir(parents=True, exist_ok=True)
        with ledger.open("a", encoding="ascii") as file:
            # The newline leads, so that a line that a kill cut off spoils no other.
            file.write("\n" + json.dumps([path.name, digest, kind]))
