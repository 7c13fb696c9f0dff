"""Tells whether a file still holds what it held, and reads it only if it may not."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bitsweep.support.files import file_digest

_FOLDER = Path(".snakemake/bitsweep")


def stamp(name: str, paths: Iterable[str]) -> None:
    """Remember these files' contents under a name."""
    _write(name, {path: [_status(path), _digest(path)] for path in paths})


def stamped(name: str) -> list[str]:
    """The files that are remembered under a name."""
    try:
        return list(json.loads(_file(name).read_bytes()))
    except (OSError, ValueError, TypeError):
        return []


def changed_since_stamp(name: str) -> list[str] | None:
    """The files that differ or are gone, or None if nothing is known under the name."""
    try:
        stamps = json.loads(_file(name).read_bytes())
        suspects = {path: digest for path, (old, digest) in stamps.items() if _status(path) != old}
    except (OSError, ValueError, TypeError, AttributeError):
        return None
    current = {path: [_status(path), _digest(path)] for path in suspects}
    changed = [path for path, (_, digest) in current.items() if digest != suspects[path]]
    if suspects and not changed:
        # They were only copied or touched, so the next run need not read them again.
        with suppress(OSError):
            _write(name, stamps | current)
    return changed


def _file(name: str) -> Path:
    return _FOLDER / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.json"


def _write(name: str, stamps: dict[str, list[str | None]]) -> None:
    # One that is cut off reads as unknown, so it need not be written atomically.
    _FOLDER.mkdir(parents=True, exist_ok=True)
    _file(name).write_text(json.dumps(stamps))


def _status(path: str) -> str | None:
    """Any write moves the time of the last change, and no program can set that back."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _digest(path: str) -> str | None:
    try:
        return file_digest(path)
    except OSError:
        return None
