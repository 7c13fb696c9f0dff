"""What a row's results should tell its reader, beyond their figures."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from bitsweep.files import read_result
from bitsweep.report.stored import Line
from bitsweep.sweep import paths
from bitsweep.sweep.rows import Row

_FEW_CALIBRATING = 32
_COLLAPSE = 0.5
"""A row that keeps less than this of the float model's top-1, or of its answers, is flagged."""


def as_clause(sentence: str) -> str:
    """A row's notes are joined with semicolons."""
    is_word = sentence.partition(" ")[0].istitle()
    return (sentence[0].lower() + sentence[1:] if is_word else sentence).rstrip(".")


def on_precision(row: Row) -> Iterator[str]:
    if row.family == "source":
        yield "came quantized, so speedup and agreement are against ONNX Runtime on that file"
    for file in row.files(paths.CALIBRATION) if row.has_integers else ():
        used = read_result(Path(file))
        if used.get("count", _FEW_CALIBRATING) < min(used["settings"]["count"], _FEW_CALIBRATING):
            yield (
                f"calibrated on only {used['count']} inputs, which can cost much accuracy: give "
                "more with calibration.path"
            )
        yield from used.get("inputs", {}).get("calibration_notes", ())


def on_baseline(row: Row, trials: Line) -> Iterator[str]:
    """`trials` are those of ONNX Runtime's quantizers."""
    if row.files(paths.QUANTIZE_BASELINE) and trials:
        yield f"quantized by {trials['chosen']}, the best of {len(trials['tried'])} that were tried"
    if row.is_quantized and row.family != "int8" and row.runner == row.runtime:
        yield "runs bitsweep's file, and may only simulate its precision"
    if not row.is_host:
        yield f"{row.runtime} uses all of this CPU's instructions, whatever the target"


def on_library(row: Row, model: Line, compiled: Line) -> Iterator[str]:
    share = compiled["integer_share"]
    if row.is_quantized and row.family == "int8" and share is not None and share < 100:
        yield f"{100 - share:.3g}% of its multiply-adds run in float"
    if model.get("text") == "causal" and (reason := compiled.get("why_no_generation")):
        yield f"has no prefill or decode, because {reason}"


def limit_of(search: Line) -> float:
    return float(search["settings"]["mixed"]["limit"])


def on_search(search: Line, accuracy: Line) -> Iterator[str]:
    """The search only estimates its loss, so the scored inputs have the last word."""
    if not search:
        return
    yield from search["notes"]
    limit = f"its limit of {limit_of(search):g} points"
    expected = f"its search expected to lose {search['expected_drop']:.2g} points of top-1"
    if "top1" not in _measures(accuracy):
        if search["limit_met"]:
            yield f"{expected}, but there is no top-1 to show that it keeps {limit}"
        return
    loss = accuracy["reference_top1"] - accuracy["top1"]
    is_met = loss <= limit_of(search) + 1e-9
    if search["limit_met"] and not is_met:
        yield f"misses {limit}: {expected}, but it loses {loss:.3g} on the scored inputs"
    elif is_met and not search["limit_met"]:
        yield f"keeps {limit} on the scored inputs, though its search did not expect that"


def collapse(accuracy: Line) -> str | None:
    agreement, perplexity = map(accuracy.get, ("agreement", "perplexity"))
    if "top1" in _measures(accuracy):
        top1, reference = accuracy["top1"], accuracy["reference_top1"]
        if top1 < _COLLAPSE * reference:
            fall = f"top-1 {top1:.1f}, against {reference:.1f} for the float model"
            return f"accuracy collapsed: {fall}"
    elif agreement is not None and agreement < 100 * _COLLAPSE:
        return f"accuracy collapsed: only {agreement:.1f}% of the answers are the float model's"
    if perplexity is not None and not _COLLAPSE * perplexity < accuracy["reference_perplexity"]:
        return (
            f"accuracy collapsed: perplexity {perplexity:.1f}, against "
            f"{accuracy['reference_perplexity']:.1f} for the float model"
        )
    if accuracy.get("is_broken"):
        return "accuracy collapsed: its outputs hold NaN or infinity"
    return None


def _measures(accuracy: Line) -> list[str]:
    return list(accuracy.get("judged_by") or ["top1"] * (accuracy.get("top1") is not None))
