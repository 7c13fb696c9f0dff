"""Snakemake replaces whatever lies at an output's path. This keeps the user's files from it."""

import re
import sys
from datetime import UTC, datetime
from pathlib import Path

from bitsweep.results.summary import Summary
from bitsweep.support.errors import BitsweepError, ConfigError
from bitsweep.support.stamps import changed_since_stamp, stamp, stamped
from bitsweep.sweep.workflow import paths

_READABLE = (paths.SUMMARY, paths.REPORT, *paths.TABLES)
"""What people open, and so may edit."""
_TREES = ("models", "data", "targets", "runs", "baselines", "logs", "figures")
_STAMP = "the report's files"
_FIGURE = re.compile(r"\d\d-.*\.svg")


def require_own_results() -> None:
    """Many projects have a results/ of their own."""
    if Path(paths.FROZEN_SWEEPS).is_dir() or _has_summary():
        return
    taken = [*map(Path, (*_READABLE, paths.SUMMARY_JSON))]
    taken += (file for tree in _TREES for file in Path(paths.RESULTS, tree).glob("*"))
    if found := next(filter(Path.exists, taken), None):
        raise ConfigError(
            f"{found} is not from a sweep, and a sweep could replace it. Rename "
            f"./{paths.RESULTS}, or run in another folder."
        )


def keep_edited_files() -> None:
    """Moves aside what the user changed in the report's files, or added to its figures."""
    ours, changed = stamped(_STAMP), changed_since_stamp(_STAMP) or ()
    folder = Path(paths.KEPT, datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ"))
    for file in _report_files():
        # A sweep that was killed, or that ran in a folder without .snakemake/, left no stamp.
        is_added = file not in (ours or _READABLE) and (ours or not _is_figure(file))
        if file in changed or is_added:
            kept = folder / Path(file).relative_to(paths.RESULTS)
            kept.parent.mkdir(parents=True, exist_ok=True)
            Path(file).rename(kept)
            print(f"bitsweep: {file} is yours, so it was moved to {kept}.", file=sys.stderr)
    stamp(_STAMP, ())


def note_report_files() -> None:
    stamp(_STAMP, _report_files())


def _report_files() -> list[str]:
    files = (*map(Path, _READABLE), *Path(paths.FIGURES).rglob("*"))
    # Snakemake marks a folder that is an output with a file of its own.
    return [str(file) for file in files if file.is_file() and file.name != ".snakemake_timestamp"]


def _is_figure(file: str) -> bool:
    return Path(file).parent == Path(paths.FIGURES) and bool(_FIGURE.fullmatch(Path(file).name))


def _has_summary() -> bool:
    try:
        Summary.read(Path(paths.SUMMARY_JSON))
    except (BitsweepError, OSError):
        return False
    return True
