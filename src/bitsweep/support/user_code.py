"""A user's own Python, named by Hydra's `_target_` and found from the current folder."""

import hashlib
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from bitsweep.support.errors import BitsweepError
from bitsweep.support.imports import absolute_name, imported_names, modules_along
from bitsweep.support.steplog import last_line, log
from bitsweep.support.user_files import is_installed, watching


@contextmanager
def loading(target: str) -> Iterator[None]:
    """Around the import and call of a user's code, whose errors are theirs to read."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with watching():
            yield
    except Exception as error:
        log.info("%s failed", target, exc_info=True)
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise BitsweepError(
            f"{target} could not be made: {type(cause).__name__}: {last_line(cause)}"
        ) from error


def code_state(settings: object) -> str:
    """Changes with the file behind any `_target_`, or the user's files that those import."""
    importlib.invalidate_caches()
    waiting = []
    for target in _targets(settings):
        if not (modules := list(modules_along(target.replace(":", "."), os.getcwd()))):
            raise BitsweepError(
                f"no Python module holds {target}. Write MODULE.NAME, where MODULE.py is in the "
                "current folder or installed."
            )
        waiting += modules
    states: dict[Path, str] = {}
    while waiting:
        name, path = waiting.pop()
        if path not in states and path.is_file():
            source = path.read_bytes()
            states[path] = f"{name} {hashlib.sha256(source).hexdigest()}"
            if path.suffix == ".py" and not is_installed(str(path)):
                waiting += _own_imports(name, path, source)
    listed = "\n".join(sorted(states.values()))
    return hashlib.sha256(listed.encode()).hexdigest()[:16] if states else ""


def _targets(settings: object) -> Iterator[str]:
    if isinstance(settings, Mapping):
        if "_target_" in settings:
            yield str(settings["_target_"])
        settings = list(settings.values())
    if isinstance(settings, list | tuple):
        for item in settings:
            yield from _targets(item)


def _own_imports(name: str, path: Path, source: bytes) -> Iterator[tuple[str, Path]]:
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    for imported in set(imported_names(source)):
        for module, file in modules_along(absolute_name(imported, package), os.getcwd()):
            if not is_installed(str(file)):
                yield module, file
