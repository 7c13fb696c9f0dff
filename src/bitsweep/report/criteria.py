"""Whether a row is accurate enough by its task's metrics, and the words for that."""

from collections.abc import Sequence

from bitsweep.results.accuracy import Scores
from bitsweep.results.summary import Line
from bitsweep.tasks.metric import HitRate, Metric
from bitsweep.tasks.settings import Limits
from bitsweep.tasks.signal import AGREEMENT, SNR
from bitsweep.tasks.table import all_metrics, metrics_named


def scored_metrics(line: Line) -> list[Metric]:
    """Those that decide, and that it has: a row without noise has no signal-to-noise ratio."""
    return [each for each in metrics_named(line.metrics) if line.get(each.name) is not None]


def watched_metrics(judged_by: Sequence[str], *rows: Scores) -> list[Metric]:
    """Those that all the rows have. Of the hit rates, one that decides replaces agreement."""
    present = [m for m in all_metrics().values() if None not in (row.get(m.name) for row in rows)]
    rates = [m for m in present if isinstance(m, HitRate) and m.name in judged_by] or [AGREEMENT]
    return [each for each in present if each in rates or not isinstance(each, HitRate)]


def is_accurate(line: Line, limits: Limits) -> bool:
    return not line.collapsed and all(each.is_kept(line, limits) for each in scored_metrics(line))


def limit_text(line: Line, limits: Limits) -> str:
    """It follows "a combination that"."""
    return " and ".join(each.limit_text(limits) for each in metrics_named(line.metrics) or [SNR])


def accuracy_text(line: Line) -> str:
    """It follows "it has"."""
    if scores := [each.score_text(line) for each in scored_metrics(line)]:
        return " and ".join(scores)
    return "outputs that cannot be scored" if line.collapsed else "the float model's outputs"
