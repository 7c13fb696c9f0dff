"""Outputs at paths that the user names. A file there is replaced only if it is as we wrote it.

A ledger for each folder lists the names and hashes that were written to it. The ledgers lie in
the cache, so that they litter no data set. Without one, a file counts as the user's.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import atomically, cache_folder, file_digest


def require_replaceable(
    outputs: Iterable[Path], option: str, inputs: Iterable[Path | str] = ()
) -> None:
    """Call it before any work. `option` is the one that named the outputs, such as --output."""
    read, ledger_of = {os.path.realpath(path) for path in inputs}, cache(_read_ledger)
    for path in outputs:
        if os.path.realpath(path) in read:
            raise BitsweepError(f"{path} is an input too. Give {option} another path.")
        if os.path.lexists(path) and not _is_unchanged(path, ledger := ledger_of(path.parent)):
            why = "was changed since bitsweep wrote it"
            if path.name not in ledger:
                why = "exists, and bitsweep has no record of writing it"
            raise BitsweepError(f"{path} {why}. Move or delete it, or give {option} another path.")


@contextmanager
def writing_owned(path: Path) -> Iterator[Path]:
    """As `atomically`, for a path that passed `require_replaceable`."""
    with atomically(path) as partial:
        yield partial
        # The entry comes first, so that a kill leaves no file without one.
        _note(path, file_digest(partial))


def owned_files(folder: Path) -> list[Path]:
    """Those directly in the folder that are as we wrote them."""
    ledger = _read_ledger(folder)
    return [folder / name for name in ledger if _is_unchanged(folder / name, ledger)]


def _is_unchanged(path: Path, ledger: dict[str, set[str]]) -> bool:
    is_plain_file = path.is_file() and not path.is_symlink()
    return is_plain_file and path.name in ledger and file_digest(path) in ledger[path.name]


def _ledger_path(folder: Path) -> Path:
    name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
    return cache_folder() / "written" / f"{name}.jsonl"


def _read_ledger(folder: Path) -> dict[str, set[str]]:
    ledger: dict[str, set[str]] = {}
    with suppress(OSError):
        for line in _ledger_path(folder).read_bytes().split(b"\n"):
            with suppress(ValueError):
                name, digest = json.loads(line)
                ledger.setdefault(name, set()).add(digest)
    return ledger


def _note(path: Path, digest: str) -> None:
    # With a read-only cache the output is still wanted. It only cannot be replaced later.
    with suppress(OSError):
        ledger = _ledger_path(path.parent)
        ledger.parent.mkdir(parents=True, exist_ok=True)
        with ledger.open("a", encoding="ascii") as file:
            # The newline leads, so that a line that a kill cut off spoils no other.
            file.write("\n" + json.dumps([path.name, digest]))
