"""Summaries as they are kept: the current one, and each finished sweep's under history/."""

from __future__ import annotations

import re
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from bitsweep.errors import BitsweepError
from bitsweep.files import read_result, write_text
from bitsweep.settings import Report
from bitsweep.sweep import paths

Line = dict[str, Any]
"""A row's cells by column. What was not measured is absent or None."""
IDENTITY = ("model", "target", "precision", "passes", "batch", "runtime")
_SUMMARY = Path(paths.SUMMARY_JSON).name
_LONGEST_LABEL = 60
_HITS = ("hits", "agreement_hits")
_FIGURE = re.compile(r"latency_|speedup|top[15]|agreement$|images|snr_|perplexity|threads|.*_mb$")


@dataclass(frozen=True)
class Summary:
    path: Path
    lines: list[Line]
    limits: Report
    label: str | None
    command: str
    versions: dict[str, str | None]


def read_summary(place: Path) -> Summary:
    """`place` is a summary.json, a results, history or project folder, or a sweep's label."""
    labelled = sorted(Path(paths.HISTORY).glob(f"*Z-{_as_folder(str(place))}/{_SUMMARY}"))
    candidates = (place, place / _SUMMARY, place / paths.SUMMARY_JSON, *labelled[-1:])
    if not (path := next(filter(Path.is_file, candidates), None)):
        raise BitsweepError(
            f"{place} holds no {_SUMMARY}. Name a results or history folder, or a label."
        )
    document = read_result(path)
    try:
        lines, settings = document["rows"], document["settings"]
        if not all(map(_is_whole, lines)):
            raise ValueError("a row")
        limits = Report(**settings.get("report", {}))
        return Summary(
            path,
            lines,
            limits,
            settings.get("label"),
            settings.get("command", ""),
            dict(document["versions"]),
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BitsweepError(f"{path} is damaged, or no summary. Run its sweep again.") from error


def _as_folder(label: str) -> str:
    return re.sub(r"[^\w.-]+", "_", label)[:_LONGEST_LABEL]


def _is_whole(line: Line) -> bool:
    figures = (value for key, value in line.items() if _FIGURE.match(key) and value is not None)
    return (
        all(isinstance(line[key], str | int) for key in (*IDENTITY, "status"))
        and all(isinstance(value, int | float) for value in figures)
        and all(isinstance(line.get(key) or "", str) for key in ("judged_by", "doubt", "notes"))
        and all(re.fullmatch(r"([0-9a-fA-F]{2})*", line.get(key) or "") for key in _HITS)
    )


def keep_in_history(settings_json: str) -> None:
    """Nothing is added if the newest entry says the same."""
    summary, history = read_summary(Path(paths.SUMMARY_JSON)), Path(paths.HISTORY)
    newest = max(history.glob(f"[0-9]*/{_SUMMARY}"), default=None)
    if newest and newest.read_bytes() == summary.path.read_bytes():
        return
    label = _as_folder(summary.label or "")
    name = "-".join(
        filter(None, [datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%f")[:-3] + "Z", label])
    )
    partial = history / ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    write_text(partial / "settings.json", settings_json)
    for path in (paths.SUMMARY, paths.SUMMARY_JSON):
        shutil.copy(path, partial)
    partial.rename(history / name)
