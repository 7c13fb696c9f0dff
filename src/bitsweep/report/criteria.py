"""What a row's accuracy is judged by, whether it is enough, and the words for both."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from bitsweep.report.stored import Line
from bitsweep.settings import Report

_ROUNDING = 1e-9
_IMAGENET_CHANCE = 10
"""A summary without `judged_by` has a top-1 only on ImageNet, where less than this is a guess."""


@dataclass(frozen=True)
class _Criterion:
    is_kept: Callable[[Line, Report], bool]
    limit: Callable[[Report], str]
    score: Callable[[Line], str]


def measures_of(line: Line) -> list[str]:
    """The columns that decide whether it is accurate enough."""
    if line.get("judged_by"):
        return [name for name in line["judged_by"].split(" + ") if name in _CRITERIA]
    scored = (name for name in _CRITERIA if line.get(name) is not None)
    return [next((name for name in scored if name != "top1" or not doubt_of(line)), "snr_db")]


def doubt_of(line: Line) -> str | None:
    """Why a score that it has is not among its measures."""
    if line.get("judged_by") or line.get("top1") is None or _float_top1(line) >= _IMAGENET_CHANCE:
        return line.get("doubt")
    return (
        f"the float model's top-1 of {_float_top1(line):z.1f} is near chance, so no recommendation "
        "rests on it: check the labels and the preprocessing"
    )


def is_accurate(line: Line, limits: Report) -> bool:
    kept = (_CRITERIA[name].is_kept(line, limits) for name in _scored(line))
    return not line.get("collapsed") and all(kept)


def limit_text(line: Line, limits: Report) -> str:
    """It follows "a combination that"."""
    return " and ".join(_CRITERIA[name].limit(limits) for name in measures_of(line))


def accuracy_text(line: Line) -> str:
    """It follows "it has"."""
    if scores := [_CRITERIA[name].score(line) for name in _scored(line)]:
        return " and ".join(scores)
    return "outputs that cannot be scored" if line.get("collapsed") else "the float model's outputs"


def _scored(line: Line) -> list[str]:
    """A row without noise has no signal-to-noise ratio."""
    return [name for name in measures_of(line) if line.get(name) is not None]


def _float_top1(line: Line) -> float:
    return float(line["top1"] - (line.get("top1_change") or 0))


def _share(limits: Report) -> str:
    return f"{100 * limits.accuracy_limit:g}%"


def _top1_text(line: Line) -> str:
    score = f"a top-1 of {line['top1']:.1f} on {line['images']} images"
    if line.get("top1_change") is None:
        return score
    low, high = line["top1_change_low"], line["top1_change_high"]
    verdict = ", which could be chance" if line["top1_change"] and low <= 0 <= high else ""
    return (
        f"{score} ({line['top1_change']:+.1f} points from float; 95% interval {low:+.1f} to "
        f"{high:+.1f}{verdict})"
    )


def _perplexity_limit(limits: Report) -> str:
    rise = 100 / max(limits.accuracy_limit, _ROUNDING) - 100
    return f"keeps its perplexity within {rise:.2g}% of the float model's"


_CRITERIA = {
    "top1": _Criterion(
        lambda line, limits: line["top1"] >= limits.accuracy_limit * _float_top1(line) - _ROUNDING,
        lambda limits: f"keeps {_share(limits)} of the float top-1",
        _top1_text,
    ),
    "perplexity": _Criterion(
        lambda line, limits: (
            line["reference_perplexity"] >= limits.accuracy_limit * line["perplexity"]
        ),
        _perplexity_limit,
        lambda line: (
            f"a perplexity of {line['perplexity']:.1f}, against "
            f"{line['reference_perplexity']:.1f} in float"
        ),
    ),
    "agreement": _Criterion(
        lambda line, limits: line["agreement"] >= 100 * limits.accuracy_limit - _ROUNDING,
        lambda limits: (
            f"gives {_share(limits)} of the float model's answers (there is no top-1 to judge by)"
        ),
        lambda line: (
            f"{line['agreement']:.1f}% of the float model's answers on {line['images']} inputs"
        ),
    ),
    "snr_db": _Criterion(
        lambda line, limits: line["snr_db"] >= limits.least_snr_db,
        lambda limits: f"has a signal-to-noise ratio of {limits.least_snr_db:g} dB or more",
        lambda line: f"a signal-to-noise ratio of {line['snr_db']:.1f} dB",
    ),
}
