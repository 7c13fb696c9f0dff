"""Gathers each row's results, or the cause of its failure, and writes summary.csv."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from bitsweep.errors import BitsweepError
from bitsweep.files import read_result, write_result, write_table
from bitsweep.report import notes
from bitsweep.report.details import details_of
from bitsweep.report.stored import IDENTITY, Line
from bitsweep.steplog import logged_cause
from bitsweep.sweep import paths
from bitsweep.sweep.rows import Row

_STATISTICS = ("median", "p90", "mean", "std", "min", "max")
_TIMED = ("throughput", "speedup", "size_mb", "peak_memory_mb", "disturbed")
_SCORED = (
    "top1",
    "top5",
    "agreement",
    "images",
    "snr_db",
    "dataset",
    "hits",
    "agreement_hits",
    "inputs_digest",
    "doubt",
    "reference_perplexity",
)
_FURTHER_TIMED = (
    "speedup_low",
    "speedup_high",
    "prefill_tokens_per_second",
    "decode_tokens_per_second",
)
_FURTHER_SCORED = (
    "top1_low",
    "top1_high",
    "top1_change",
    "top1_change_low",
    "top1_change_high",
    "perplexity",
)
_BASIS = ("judged_by", "checked_by", "revision")
COLUMNS = (
    *(*IDENTITY, "status", "reason"),
    *(f"latency_{name}_ms" for name in _STATISTICS),
    *("throughput", "speedup", "top1", "top5", "agreement", "images", "size_mb", "peak_memory_mb"),
    *(
        "arithmetic",
        "integer_share",
        "roofline_share",
        "snr_db",
        "threads",
        "cpu",
        "dataset",
        "notes",
    ),
    *("latency_low_ms", "latency_high_ms", *_FURTHER_TIMED, *_FURTHER_SCORED, *_BASIS),
)
TEXT_COLUMNS = (
    *IDENTITY[:4],
    "runtime",
    "status",
    "reason",
    "arithmetic",
    "cpu",
    "dataset",
    "notes",
    *_BASIS,
)


def collect(rows: Sequence[Row], unfinished: Collection[str] = ()) -> list[Line]:
    """`unfinished` names outputs that were due and not made, whose old versions are stale."""
    own = {*IDENTITY, "base", "has_integers"}
    return [{**row.model_dump(include=own), **_cells(row, unfinished)} for row in rows]


def _cells(row: Row, unfinished: Collection[str]) -> Line:
    if row.unsupported:
        return {"status": "unsupported", "reason": row.unsupported}
    if reason := _failure(row, unfinished):
        return {"status": "failed", "reason": reason}
    try:
        return _measurements(row)
    except BitsweepError as error:
        return {"status": "failed", "reason": str(error)}
    except (KeyError, TypeError, ValueError) as error:
        folder = Path(row.path(paths.LATENCY.output)).parent
        return {
            "status": "failed",
            "reason": (
                f"A result in {folder} is damaged ({error!r}). Delete that folder and run again."
            ),
        }


def _failure(row: Row, unfinished: Collection[str]) -> str | None:
    if all(path not in unfinished and Path(path).exists() for path in row.results()):
        return None
    return failed_step(row) or "The sweep stopped before this row was finished. Run it again."


def failed_step(row: Row) -> str | None:
    for step in row.steps():
        # Snakemake removes a job's output before it starts, and its log shows that it did start.
        output, log = Path(row.path(step.output)), Path(row.path(step.log))
        if log.exists() and not output.exists():
            return f"{step.name} failed: {logged_cause(log).rstrip('.')}. Log: {log}"
    return None


def _measurements(row: Row) -> Line:
    latency = read_result(Path(row.path(paths.LATENCY.output)))
    accuracy = read_result(Path(row.path(paths.ACCURACY.output)))
    model, search = _stored(row, paths.MODEL_INFO).get("model", {}), _search(row)
    cells: Line = {
        "status": latency["status"],
        "reason": latency.get("reason"),
        "collapsed": notes.collapse(accuracy),
    }
    if row.is_baseline and latency["status"] != "ok":
        return {**cells, "status": "unsupported"}
    remarks = [
        accuracy.get("doubt"),
        *accuracy.get("notes", ()),
        *model.get("notes", ()),
        *notes.on_precision(row),
        *notes.on_search(search, accuracy),
        cells["collapsed"],
        accuracy.get("warning"),
        *latency.get("notes", ()),
    ]
    if row.is_baseline:
        remarks += notes.on_baseline(row, _stored(row, paths.BASELINE_TRIALS))
    else:
        cells |= _compiled_cells(row, model, remarks)
    if search:
        cells["search"] = {"limit": notes.limit_of(search), "is_met": search["limit_met"]}
    cells |= {"judged_by": " + ".join(accuracy.get("judged_by", ())) or None}
    cells |= {"revision": model.get("revision")}
    cells |= {
        f"latency_{name}_ms": latency.get(f"{name}_ms") for name in (*_STATISTICS, "low", "high")
    }
    cells |= {key: latency.get(key) for key in (*_TIMED, *_FURTHER_TIMED)}
    cells |= {key: accuracy.get(key) for key in (*_SCORED, *_FURTHER_SCORED)}
    cells["inputs_key"] = _inputs_key(accuracy)
    if latency["status"] == "ok":
        hardware = (
            read_result(Path(row.path(paths.PROBE.output))).get("device") or latency["hardware"]
        )
        cells |= {
            "threads": latency["settings"]["threads"],
            "cpu": hardware.get("gpu") or hardware["cpu"],
            "hardware": hardware,
        }
    if cells["disturbed"]:
        remarks.append(
            f"its timing was disturbed in all {latency['attempts']} attempts: {cells['disturbed']}"
        )
    return {**cells, "notes": "; ".join(dict.fromkeys(filter(None, remarks)))}


def _stored(row: Row, pattern: str) -> Line:
    """A result that only adds remarks, so a row can do without it."""
    path = Path(row.path(pattern))
    return read_result(path) if path.exists() and path.stat().st_size else {}


def _search(row: Row) -> Line:
    return read_result(Path(row.path(paths.MIXED_SEARCH))) if row.family == "mixed" else {}


def _inputs_key(accuracy: Line) -> str:
    """Of the inputs' names and labels. Summaries without `inputs_digest` have only this."""
    names = [name.rpartition("/")[2] for name in accuracy.get("scored", ())]
    return hashlib.sha256(ascii((names, accuracy.get("labels"))).encode()).hexdigest()[:16]


def _compiled_cells(row: Row, model: Line, remarks: list[str | None]) -> Line:
    compiled = read_result(Path(row.path(paths.COMPILE_RESULT)))
    profile, share = read_result(Path(row.path(paths.PROFILE.output))), compiled["integer_share"]
    verified = _stored(row, paths.VERIFY.output)
    remarks += [note for file in row.files(paths.TUNE) for note in read_result(Path(file))["notes"]]
    remarks += notes.on_library(row, model, compiled)
    remarks += map(notes.as_clause, (*verified.get("notes", ()), *profile.get("notes", ())))
    kinds = compiled["arithmetic"].items()
    return {
        "integer_share": share,
        "code_digest": compiled.get("code_digest"),
        "arithmetic": " + ".join(f"{_as_share(part)} {kind}" for kind, part in kinds),
        "roofline_share": profile.get("roofline_share"),
        "checked_by": verified.get("method"),
        "details": details_of(row, compiled, profile, verified),
    }


def _as_share(percent: float) -> str:
    """Only the whole is shown as 100%."""
    return "100%" if percent == 100 else f"{min(percent, 99.9):.3g}%"


def write_summary(lines: Sequence[Line], settings: Mapping[str, Any], folder: Path) -> None:
    write_csv(lines, folder / Path(paths.SUMMARY).name)
    write_result(folder / Path(paths.SUMMARY_JSON).name, settings, {"rows": lines})


def write_csv(lines: Sequence[Line], path: Path) -> None:
    write_table(path, COLUMNS, (map(line.get, COLUMNS) for line in lines))
