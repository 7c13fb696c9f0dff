"""The answer, in plain words: the fastest combination that is accurate enough."""

from __future__ import annotations

import os
from dataclasses import dataclass

from bitsweep.report.cells import cell, choice_name
from bitsweep.report.groups import Group, drift_warning, ratio
from bitsweep.report.stored import Line
from bitsweep.settings import Report

_NAMED = 4
_YARDSTICK = {"speedup": 1.0}


@dataclass(frozen=True)
class Answer:
    group: Group
    best: Line | None
    sentences: list[str]
    warnings: list[str]
    library: str | None = None


def is_accurate(line: Line, limits: Report) -> bool:
    if line.get("collapsed"):
        return False
    if line.get("top1") is not None:
        return bool(
            line["top1"]
            >= limits.accuracy_limit * (line["top1"] - (line.get("top1_change") or 0)) - 1e-9
        )
    if line.get("perplexity") is not None:
        return bool(line["reference_perplexity"] >= limits.accuracy_limit * line["perplexity"])
    if line.get("agreement") is not None:
        return bool(line["agreement"] >= 100 * limits.accuracy_limit - 1e-9)
    return line.get("snr_db") is None or line["snr_db"] >= limits.least_snr_db


def answer(group: Group, limits: Report) -> Answer:
    own = [line for line in group.timed if line["passes"]]
    allowed = [line for line in own if is_accurate(line, limits)]
    warnings = [
        f"{choice_name(line)}: {line['collapsed']}."
        for line in group.lines
        if line.get("collapsed")
    ]
    if not own:
        statuses = ", ".join(
            dict.fromkeys(line["status"] for line in group.lines if line["passes"])
        )
        return Answer(
            group, None, [f"No combination was timed; their status is {statuses}."], warnings
        )
    if not allowed:
        sentences = [
            f"No combination {_limit(own[0], limits)}.",
            f"The fastest is {choice_name(own[0])}, with {_accuracy(own[0])}.",
        ]
        return Answer(group, None, sentences, warnings)
    best = _plainest(group, allowed)
    sentences = [
        (
            f"The fastest combination that {_limit(best, limits)} is {choice_name(best)}, at "
            f"{cell(best, 'latency_median_ms')} ms."
        ),
        *_gain(group, best),
        f"It has {_accuracy(best)}, and a library of {cell(best, 'size_mb')} MB.",
    ]
    if ties := [line for line in allowed if line is not best and group.is_tie(line, best)]:
        sentences.append(f"It is a tie with {_listed(ties)}: the difference is inside the noise.")
    if not is_accurate(fastest := own[0], limits) and not group.is_tie(fastest, best):
        sentences.append(
            f"{choice_name(fastest)} is {ratio(fastest, best):.2f} times as fast again, but "
            f"outside the limit, with {_accuracy(fastest)}."
        )
    rivals = (line for line in group.timed if not line["passes"] and is_accurate(line, limits))
    if (rival := next(rivals, None)) and (group.is_tie(rival, best) or ratio(rival, best) > 1):
        verdict = (
            "ties with it"
            if group.is_tie(rival, best)
            else f"is {ratio(rival, best):.2f} times as fast"
        )
        sentences.append(f"The baseline {choice_name(rival)} {verdict}.")
    if best.get("disturbed"):
        warnings.append(f"Its timing was disturbed: {best['disturbed']}.")
    if (best.get("speedup") or 1) < 1 and not group.is_tie(best, _YARDSTICK):
        warnings.append(
            f"ONNX Runtime on the float model is {1 / best['speedup']:.2f} times as fast, so "
            "compiling gains no speed here."
        )
    warnings += drift_warning([group])
    return Answer(group, best, sentences, warnings, _library(best))


def _plainest(group: Group, allowed: list[Line]) -> Line:
    """A pass list that only ties with the one that it was made from has gained nothing."""
    best = fastest = allowed[0]
    while best.get("base") and (base := group.twin(best, passes=best["base"])):
        if base not in allowed or not group.is_tie(base, fastest):
            break
        best = base
    return best


def _limit(line: Line, limits: Report) -> str:
    share = f"{100 * limits.accuracy_limit:g}%"
    if line.get("top1") is not None:
        return f"keeps {share} of the float top-1"
    if line.get("perplexity") is not None:
        return (
            f"keeps its perplexity within {100 / max(limits.accuracy_limit, 1e-9) - 100:.2g}% of "
            "the float model's"
        )
    if line.get("agreement") is not None:
        return f"gives {share} of the float model's answers (there is no top-1 to judge by)"
    return f"has a signal-to-noise ratio of {limits.least_snr_db:g} dB or more"


def _accuracy(line: Line) -> str:
    if line.get("top1_change") is not None:
        low, high = line["top1_change_low"], line["top1_change_high"]
        verdict = ", which could be chance" if line["top1_change"] and low <= 0 <= high else ""
        change = (
            f"{line['top1_change']:+.1f} points from float; 95% interval {low:+.1f} to "
            f"{high:+.1f}{verdict}"
        )
        return f"a top-1 of {line['top1']:.1f} on {line['images']} images ({change})"
    if line.get("perplexity") is not None:
        return (
            f"a perplexity of {line['perplexity']:.1f}, against "
            f"{line['reference_perplexity']:.1f} in float"
        )
    if line.get("agreement") is not None:
        return f"{line['agreement']:.1f}% of the float model's answers on {line['images']} inputs"
    if line.get("snr_db") is not None:
        return f"a signal-to-noise ratio of {line['snr_db']:.1f} dB"
    return "the float model's outputs"


def _gain(group: Group, best: Line) -> list[str]:
    gains = (
        [f"{best['speedup']:.2f} times as fast as ONNX Runtime on the float model"]
        if best.get("speedup")
        else []
    )
    floats = (line for line in group.timed if line["passes"] and line["precision"] == "fp32")
    if (
        best["precision"] != "fp32"
        and (plain := next(floats, None))
        and not group.is_tie(best, plain)
    ):
        gains.append(f"{ratio(best, plain):.2f} times as fast as the best fp32 combination")
    return [f"That is {', and '.join(gains)}."] if gains else []


def _listed(lines: list[Line]) -> str:
    more = f" and {len(lines) - _NAMED} more" if len(lines) > _NAMED else ""
    return ", ".join(map(choice_name, lines[:_NAMED])) + more


def _library(line: Line) -> str | None:
    """A summary in the history has outlived its library, which a later sweep may have replaced."""
    if (
        not (inside := (line.get("details") or {}).get("library"))
        or line["folder"].parent.name == "history"
    ):
        return None
    return os.path.normpath(line["folder"] / inside.partition("/")[2])
