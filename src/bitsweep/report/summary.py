"""Gathers each row's results, or the cause of its failure, and writes summary.csv."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from bitsweep.errors import BitsweepError
from bitsweep.files import read_result, write_result, write_table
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
    *("latency_low_ms", "latency_high_ms", *_FURTHER_TIMED, *_FURTHER_SCORED),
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
)
_FEW_CALIBRATING = 32
_COLLAPSE = 0.5
"""A row that keeps less than this of the float model's top-1, or of its answers, is flagged."""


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
    cells: Line = {
        "status": latency["status"],
        "reason": latency.get("reason"),
        "collapsed": _collapse(accuracy),
    }
    notes = [
        *accuracy.get("notes", ()),
        *_precision_notes(row),
        *_search_notes(row, accuracy),
        cells["collapsed"],
        accuracy.get("warning"),
    ]
    if row.is_baseline:
        if latency["status"] != "ok":
            return {**cells, "status": "unsupported"}
        if not row.is_host:
            notes.append(f"{row.runtime} uses all of this CPU's instructions, whatever the target")
    else:
        cells |= _compiled_cells(row, notes)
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
        notes.append(
            f"its timing was disturbed in all {latency['attempts']} attempts: {cells['disturbed']}"
        )
    return {**cells, "notes": "; ".join(filter(None, notes))}


def _inputs_key(accuracy: Line) -> str:
    """Equal for the same inputs in the same order, wherever they are kept."""
    names = [name.rpartition("/")[2] for name in accuracy.get("scored", ())]
    return hashlib.sha256(ascii((names, accuracy.get("labels"))).encode()).hexdigest()[:16]


def _compiled_cells(row: Row, notes: list[str | None]) -> Line:
    compiled = read_result(Path(row.path(paths.COMPILE_RESULT)))
    profile, share = read_result(Path(row.path(paths.PROFILE.output))), compiled["integer_share"]
    notes += [note for file in row.files(paths.TUNE) for note in read_result(Path(file))["notes"]]
    notes += profile.get("notes", ())
    if row.is_quantized and row.family == "int8" and share is not None and share < 100:
        notes.append(f"{100 - share:.3g}% of its multiply-adds run in float")
    kinds = compiled["arithmetic"].items()
    return {
        "integer_share": share,
        "code_digest": compiled.get("code_digest"),
        "arithmetic": " + ".join(f"{_as_share(part)} {kind}" for kind, part in kinds),
        "roofline_share": profile.get("roofline_share"),
        "details": details_of(row, compiled, profile),
    }


def _as_share(percent: float) -> str:
    """Only the whole is shown as 100%."""
    return "100%" if percent == 100 else f"{min(percent, 99.9):.3g}%"


def _precision_notes(row: Row) -> list[str]:
    notes = []
    if row.family == "source":
        notes.append(
            "came quantized, so speedup and agreement are against ONNX Runtime on that file"
        )
    for file in row.files(paths.CALIBRATION) if row.has_integers else ():
        used = read_result(Path(file))
        if used.get("count", _FEW_CALIBRATING) < min(used["settings"]["count"], _FEW_CALIBRATING):
            notes.append(
                f"calibrated on only {used['count']} inputs, which can cost much accuracy: give "
                "more with calibration.path"
            )
    if row.is_baseline and row.is_quantized and row.family != "int8" and row.runner == row.runtime:
        notes.append("runs bitsweep's file, and may only simulate its precision")
    return notes


def _search_notes(row: Row, accuracy: Line) -> list[str]:
    """The search for mixed widths can only estimate the loss that the row then measures."""
    if row.family != "mixed":
        return []
    search = read_result(Path(row.path(paths.MIXED_SEARCH)))
    limit, lost = search["settings"]["mixed"]["limit"], -(accuracy.get("top1_change") or 0)
    missed = f"it lost {lost:.3g} points of top-1, though its search expected at most {limit:g}"
    return [*search["notes"], *[missed] * (search["limit_met"] and lost > limit + 1e-9)]


def _collapse(accuracy: Line) -> str | None:
    top1, agreement, perplexity = map(accuracy.get, ("top1", "agreement", "perplexity"))
    if top1 is not None:
        reference = accuracy["reference_top1"]
        fall = f"top-1 {top1:.1f}, against {reference:.1f} for the float model"
        return f"accuracy collapsed: {fall}" if top1 < _COLLAPSE * reference else None
    if agreement is not None and agreement < 100 * _COLLAPSE:
        return f"accuracy collapsed: only {agreement:.1f}% of the answers are the float model's"
    if perplexity is not None and not _COLLAPSE * perplexity < accuracy["reference_perplexity"]:
        return (
            f"accuracy collapsed: perplexity {perplexity:.1f}, against "
            f"{accuracy['reference_perplexity']:.1f} for the float model"
        )
    return (
        "accuracy collapsed: its outputs hold NaN or infinity"
        if accuracy.get("is_broken")
        else None
    )


def write_summary(lines: Sequence[Line], settings: Mapping[str, Any], folder: Path) -> None:
    write_csv(lines, folder / Path(paths.SUMMARY).name)
    write_result(folder / Path(paths.SUMMARY_JSON).name, settings, {"rows": lines})


def write_csv(lines: Sequence[Line], path: Path) -> None:
    write_table(path, COLUMNS, (map(line.get, COLUMNS) for line in lines))
