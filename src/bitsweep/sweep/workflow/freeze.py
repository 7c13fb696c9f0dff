"""Resolves a sweep once and hands the same file to every job, so that edits cannot reach them."""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bitsweep.support.errors import ConfigError, require_known
from bitsweep.support.files import write_text
from bitsweep.sweep.config.overrides import split_overrides
from bitsweep.sweep.config.schema import Sweep
from bitsweep.sweep.workflow import paths

BAD_CONFIG = 2
_LOCK = FileLock(paths.LOCK, thread_local=False)
_FROZEN_VARIABLE = "BITSWEEP_FROZEN_SWEEP"


def freeze(sweep: Sweep) -> Path:
    text = sweep.model_dump_json(indent=1)
    path = Path(paths.FROZEN_SWEEPS, f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.json")
    write_text(path, text)
    return path


def sweep_for_workflow(config: Mapping[str, Any], is_main_process: bool) -> Sweep:
    """`config` is Snakemake's: `experiment` and `overrides`, or the `frozen` file."""
    frozen = config.get("frozen") if is_main_process else os.environ.get(_FROZEN_VARIABLE)
    frozen = frozen or config.get("frozen") or freeze(_resolve_or_exit(config))
    os.environ[_FROZEN_VARIABLE] = os.path.abspath(frozen)
    return Sweep.model_validate_json(Path(frozen).read_bytes())


def _resolve_or_exit(config: Mapping[str, Any]) -> Sweep:
    from bitsweep.sweep.config.resolve import resolve_sweep, warn_of_unused_file

    with exiting_on_bad_config():
        for key in config:
            require_known("--config", key, ("experiment", "overrides"))
        experiment = [f"experiment={config['experiment']}"] if "experiment" in config else []
        overrides = split_overrides(str(config.get("overrides") or ""))
        return resolve_sweep([*experiment, *overrides], warn_of_unused_file)


@contextmanager
def exiting_on_bad_config() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        print(f"bitsweep: {error}", file=sys.stderr)
        sys.exit(BAD_CONFIG)


def lock_results() -> None:
    """Held until this process ends, however it ends."""
    try:
        _LOCK.acquire(blocking=False)
    except Timeout:
        sys.exit("bitsweep: another sweep is running in this folder. Wait for it, or use another.")


def remove_partial_files() -> None:
    """What killed jobs left half written. It is never read, but can be large."""
    for path in list(Path(paths.RESULTS).rglob(".*.partial*")):
        if path.is_file():
            path.unlink()
        elif path.is_dir():
            shutil.rmtree(path)
