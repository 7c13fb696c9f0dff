"""The real regressions between two sweeps: those that noise and chance do not explain."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from bitsweep.datasets.readers import kind_of
from bitsweep.errors import BitsweepError
from bitsweep.measure.scores import paired_interval, unpacked
from bitsweep.report.cells import row_name
from bitsweep.report.criteria import measures_of
from bitsweep.report.groups import is_tie, machine_of, ratio
from bitsweep.report.stored import IDENTITY, Line, Summary

_SNR_DECIBELS = 1.0
_AGREEMENT_POINTS = 1.0
"""For outputs of many labels, whose places are not kept."""
_PERPLEXITY_RATIO = 1.01
_RANKS = {"ok": 3, "emulated": 2, "compiled": 1}


@dataclass
class Comparison:
    """`remarks` name what could not be compared."""

    compared: int = 0
    regressions: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def compare(old: Summary, new: Summary, tolerance: float) -> Comparison:
    """A row may lose the share `tolerance` of its speed."""
    before, after = (
        {tuple(map(line.get, IDENTITY)): line for line in each.lines} for each in (old, new)
    )
    if before.keys().isdisjoint(after):
        raise BitsweepError(f"{old.path} and {new.path} have no row in common.")
    result = Comparison()
    if old.versions.get("onnxruntime") != new.versions.get("onnxruntime"):
        result.remarks.append(
            "the versions of ONNX Runtime differ, so times are compared instead of speedups"
        )
        for lines in (before, after):
            lines.update({key: {**line, "speedup": None} for key, line in lines.items()})
    for key, line in before.items():
        if key not in after:
            result.remarks.append(f"{row_name(line)}: not in the new sweep")
            continue
        result.compared += 1
        for is_regression, text in _changes(line, after[key], tolerance):
            (result.regressions if is_regression else result.remarks).append(
                f"{row_name(line)}: {text}"
            )
    return result


def _changes(old: Line, new: Line, tolerance: float) -> Iterator[tuple[bool, str]]:
    if _RANKS.get(new["status"], 0) < _RANKS.get(old["status"], 0):
        yield (
            new["status"] not in _RANKS,
            f"was {old['status']}, and is {new['status']}: {new.get('reason')}",
        )
    if old.get("latency_median_ms") and new.get("latency_median_ms"):
        is_disturbed = bool(old.get("disturbed") or new.get("disturbed"))
        if machine_of(old) != machine_of(new):
            yield False, "speed is not compared, as the hardware differs"
        elif ratio(new, old) < 1 - tolerance and not is_tie(new, old):
            times = f"{old['latency_median_ms']:.3g} ms, now {new['latency_median_ms']:.3g} ms"
            yield (
                not is_disturbed,
                f"{ratio(new, old):.2f} of its speed ({times})"
                + ", but a timing was disturbed" * is_disturbed,
            )
        elif is_disturbed:
            yield False, "a timing was disturbed, so a loss of speed could be hidden"
    if old.get("revision") and new.get("revision") and old["revision"] != new["revision"]:
        yield False, f"the model's revision was {old['revision']}, and is {new['revision']}"
    if not (old.get("images") and new.get("images")):
        return
    if reason := _why_other_inputs(old, new):
        yield False, f"accuracy is not compared, as {reason}"
        return
    if old.get("top1") is not None and new.get("top1") is None:
        yield False, "top1 is not compared, as the new sweep has none"
    losses = list(_accuracy_losses(old, new))
    if not losses and new.get("collapsed") and not old.get("collapsed"):
        losses.append(new["collapsed"])
    yield from ((True, text) for text in losses)


def _why_other_inputs(old: Line, new: Line) -> str | None:
    if old.get("inputs_digest") and new.get("inputs_digest"):
        return None if old["inputs_digest"] == new["inputs_digest"] else "the inputs differ"
    # Without a digest there are only the inputs' names, and rows and windows are just numbered.
    if any(kind_of(line.get("dataset")) != "images" for line in (old, new)):
        return "a sweep did not record the content of its inputs"
    return None if old.get("inputs_key") == new.get("inputs_key") else "the inputs differ"


def _hits(line: Line, measure: str) -> str | None:
    """`hits` are those of top-1 if there is one, and otherwise of agreement."""
    if measure == "top1" or (line.get("top1") is None and line.get("hits")):
        return line.get("hits")
    return line.get("agreement_hits")


def _has_fallen(old: Line, new: Line, measure: str) -> bool:
    if None in (old.get(measure), new.get(measure)):
        return False
    if (before := _hits(old, measure)) and (after := _hits(new, measure)):
        hits = (unpacked(each, old["images"]) for each in (after, before))
        return paired_interval(*hits)[1] < 0
    return bool(new[measure] < old[measure] - _AGREEMENT_POINTS)


def _accuracy_losses(old: Line, new: Line) -> Iterator[str]:
    measures = measures_of(old)
    measure = "top1" if "top1" in measures and new.get("top1") is not None else "agreement"
    if _has_fallen(old, new, measure):
        yield f"{measure} fell from {old[measure]:.1f} to {new[measure]:.1f}"
    if (
        "perplexity" in measures
        and (new.get("perplexity") or 0) > _PERPLEXITY_RATIO * old["perplexity"]
    ):
        yield f"perplexity rose from {old['perplexity']:.2f} to {new['perplexity']:.2f}"
    # A float row's noise is only that of rounding, which any change of order moves.
    is_narrow = old["precision"] != "fp32" and None not in (old.get("snr_db"), new.get("snr_db"))
    if is_narrow and new["snr_db"] < old["snr_db"] - _SNR_DECIBELS:
        yield f"the signal-to-noise ratio fell from {old['snr_db']:.1f} to {new['snr_db']:.1f} dB"
