"""The real regressions between two sweeps: those that noise and chance do not explain."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from bitsweep.errors import BitsweepError
from bitsweep.measure.scores import paired_interval
from bitsweep.report.cells import row_name
from bitsweep.report.groups import is_tie, machine_of, ratio
from bitsweep.report.stored import IDENTITY, Line, Summary

_SNR_DECIBELS = 1.0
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
    if old.get("images") and new.get("images"):
        if old.get("inputs_key") != new.get("inputs_key"):
            yield False, "accuracy is not compared, as the inputs differ"
        else:
            yield from ((True, text) for text in _accuracy_losses(old, new))


def _accuracy_losses(old: Line, new: Line) -> Iterator[str]:
    if old.get("hits") and new.get("hits"):
        hits = (
            np.unpackbits(
                np.frombuffer(bytes.fromhex(each["hits"]), np.uint8), count=each["images"]
            )
            > 0
            for each in (new, old)
        )
        if paired_interval(*hits)[1] < 0:
            measure = "agreement" if new.get("top1") is None else "top1"
            yield f"{measure} fell from {old[measure]:.1f} to {new[measure]:.1f}"
    if (
        old.get("perplexity")
        and (new.get("perplexity") or 0) > _PERPLEXITY_RATIO * old["perplexity"]
    ):
        yield f"perplexity rose from {old['perplexity']:.2f} to {new['perplexity']:.2f}"
    # A float row's noise is only that of rounding, which any change of order moves.
    is_narrow = old["precision"] != "fp32" and None not in (old.get("snr_db"), new.get("snr_db"))
    if is_narrow and new["snr_db"] < old["snr_db"] - _SNR_DECIBELS:
        yield f"the signal-to-noise ratio fell from {old['snr_db']:.1f} to {new['snr_db']:.1f} dB"
