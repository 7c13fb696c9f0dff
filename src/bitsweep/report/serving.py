"""Latency against throughput, over all the targets and batches of one model on one machine."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from bitsweep.report.answer import Answer
from bitsweep.report.cells import cell, choice_name
from bitsweep.report.groups import median_ms
from bitsweep.results.summary import SummaryRow


@dataclass(frozen=True)
class Serving:
    """`rows` are all that were timed, and the other two the best of those that are recommended."""

    rows: list[SummaryRow]
    for_latency: SummaryRow
    for_throughput: SummaryRow

    @property
    def title(self) -> str:
        return f"{self.for_latency.model}, latency against throughput"

    @property
    def sentences(self) -> list[str]:
        if self.for_latency is self.for_throughput:
            return [f"The best for both is {_described(self.for_latency)}."]
        return [
            f"The lowest latency is that of {_described(self.for_latency)}.",
            f"The highest throughput is that of {_described(self.for_throughput)}.",
        ]


def servings(answers: Sequence[Answer]) -> list[Serving]:
    """For the models that were timed with streams."""
    rows: dict[object, list[SummaryRow]] = defaultdict(list)
    recommended: dict[object, list[SummaryRow]] = defaultdict(list)
    for answer in answers:
        if plotted := [row for row in answer.group.plotted if row.throughput]:
            subject = answer.group.model, plotted[0].cpu
            rows[subject] += plotted
            if answer.best in plotted:
                recommended[subject].append(answer.best)
    return [
        Serving(rows[subject], min(best, key=median_ms), max(best, key=_throughput))
        for subject, best in recommended.items()
        if any(row.streams for row in rows[subject])
    ]


def _throughput(row: SummaryRow) -> float:
    return row.throughput or 0


def _described(row: SummaryRow) -> str:
    streams = f" in {row.streams} streams" if row.streams else ""
    return (
        f"{choice_name(row)} on {row.target}, batch {row.batch}: {cell(row, 'latency_median_ms')} "
        f"ms, and {cell(row, 'throughput')} inputs a second{streams}"
    )
