"""Gathers each row's results, or the cause of its failure, and writes summary.csv."""

from __future__ import annotations

import csv
import io
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from bitsweep.errors import BitsweepError
from bitsweep.files import csv_cell, read_result, write_result, write_text
from bitsweep.steplog import logged_cause
from bitsweep.sweep import paths
from bitsweep.sweep.rows import Row

Line = dict[str, Any]
"""A row's cells by column. What was not measured is absent or None."""

_IDENTITY = ("model", "target", "precision", "passes", "batch", "runtime")
_STATISTICS = ("median", "p90", "mean", "std", "min", "max")
_INTERVALS = ("top1_low", "top1_high", "top1_change", "top1_change_low", "top1_change_high")
COLUMNS = (
    *_IDENTITY,
    "status",
    "reason",
    *(f"latency_{name}_ms" for name in _STATISTICS),
    "throughput",
    "speedup",
    "top1",
    "top5",
    "agreement",
    "images",
    "size_mb",
    "peak_memory_mb",
    "arithmetic",
    "integer_share",
    "roofline_share",
    "snr_db",
    *_INTERVALS,
    "perplexity",
    "threads",
    "cpu",
    "dataset",
    "notes",
)
_COLLAPSE = 0.5
"""A row that keeps less than this of the float model's top-1, or of its answers, is flagged."""


def collect(rows: Sequence[Row], unfinished: Collection[str] = ()) -> list[Line]:
    """`unfinished` names outputs that were due and not made, whose old versions are stale."""
    return [{**row.model_dump(include=set(_IDENTITY)), **_cells(row, unfinished)} for row in rows]


def _cells(row: Row, unfinished: Collection[str]) -> Line:
    if row.unsupported:
        return {"status": "unsupported", "reason": row.unsupported}
    if reason := _failure(row, unfinished):
        return {"status": "failed", "reason": reason}
    try:
        return _measurements(row)
    except BitsweepError as error:
        return {"status": "failed", "reason": str(error)}


def _failure(row: Row, unfinished: Collection[str]) -> str | None:
    results = row.results()
    if all(path not in unfinished and Path(path).exists() for path in results):
        return None
    for step in row.steps():
        # Snakemake removes a job's output before it starts, and its log shows that it did start.
        output, log = Path(row.path(step.output)), Path(row.path(step.log))
        if log.exists() and not output.exists():
            return f"{step.name} failed: {logged_cause(log).rstrip('.')}. Log: {log}"
    return "The sweep stopped before this row was finished. Run it again."


def _measurements(row: Row) -> Line:
    latency = read_result(Path(row.path(paths.LATENCY.output)))
    accuracy = read_result(Path(row.path(paths.ACCURACY.output)))
    notes = [*accuracy.get("notes", ()), *_precision_notes(row), *_collapse(accuracy)]
    notes += filter(None, [accuracy.get("warning")])
    cells: Line = {"status": latency["status"], "reason": latency.get("reason")}
    if row.is_baseline:
        if latency["status"] == "compiled":
            return {**cells, "status": "unsupported"}
        if not row.is_host:
            notes.append(f"{row.runtime} uses all of this CPU's instructions, whatever the target")
    else:
        compiled = read_result(Path(row.path(paths.COMPILE_RESULT)))
        cells["integer_share"] = share = compiled["integer_share"]
        kinds = compiled["arithmetic"].items()
        cells["arithmetic"] = " + ".join(f"{_as_share(part)} {kind}" for kind, part in kinds)
        profile = read_result(Path(row.path(paths.PROFILE.output)))
        cells["roofline_share"] = profile.get("roofline_share")
        notes += [
            note for file in row.files(paths.TUNE) for note in read_result(Path(file))["notes"]
        ]
        if row.is_quantized and row.family == "int8" and share is not None and share < 100:
            notes.append(f"{100 - share:.3g}% of its multiply-adds run in float")
    cells |= {f"latency_{name}_ms": latency.get(f"{name}_ms") for name in _STATISTICS}
    cells |= {
        key: latency.get(key) for key in ("throughput", "speedup", "size_mb", "peak_memory_mb")
    }
    cells |= {key: accuracy.get(key) for key in ("top1", "top5", "agreement", "images", "snr_db")}
    cells |= {key: accuracy.get(key) for key in (*_INTERVALS, "perplexity")}
    if latency["status"] == "ok":
        cells |= {"threads": latency["settings"]["threads"], "cpu": latency["hardware"]["cpu"]}
    return {**cells, "dataset": accuracy.get("dataset"), "notes": "; ".join(notes)}


def _as_share(percent: float) -> str:
    """Only the whole is shown as 100%."""
    return "100%" if percent == 100 else f"{min(percent, 99.9):.3g}%"


def _precision_notes(row: Row) -> list[str]:
    notes = []
    if row.family == "source":
        notes.append(
            "came quantized, so speedup and agreement are against ONNX Runtime on that file"
        )
    if row.family == "mixed":
        notes += read_result(Path(row.path(paths.MIXED_SEARCH)))["notes"]
    if row.is_baseline and row.is_quantized and row.family != "int8" and row.runner == row.runtime:
        notes.append("runs bitsweep's file, and may only simulate its precision")
    return notes


def _collapse(accuracy: Line) -> list[str]:
    top1, agreement = accuracy.get("top1"), accuracy.get("agreement")
    if top1 is not None:
        reference = accuracy["reference_top1"]
        fall = f"top-1 {top1:.1f}, against {reference:.1f} for the float model"
        return [f"accuracy collapsed: {fall}"] if top1 < _COLLAPSE * reference else []
    if agreement is not None and agreement < 100 * _COLLAPSE:
        return [f"accuracy collapsed: only {agreement:.1f}% of the answers are the float model's"]
    return []


def write_summary(rows: Sequence[Row], csv_path: Path, json_path: Path) -> None:
    lines = collect(rows)
    write_csv(lines, csv_path)
    write_result(json_path, {}, {"rows": lines})


def write_csv(lines: Sequence[Line], path: Path) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([csv_cell(line.get(column)) for column in COLUMNS] for line in lines)
    write_text(path, text.getvalue())
