"""What the search needs from one kernel, whichever way its candidates are made."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from tvm import tirx

from bitsweep.tuning.records import Candidate, TuningRecord

_WORTHWHILE_RATIO = 0.98
"""A smaller gain than this is within the noise, and the rule's choice stays."""


class TuningTask(ABC):
    """`rule` is the untuned candidate. `seconds` is its time, in all its calls, in the model."""

    def __init__(self, key: str, label: str, rule: Candidate) -> None:
        self.key, self.label, self.rule = key, label, rule
        self.seconds = 0.0

    @abstractmethod
    def accepts(self, candidate: Candidate) -> bool:
        """Whether a stored candidate may be used here."""

    @abstractmethod
    def propose(self, records: Sequence[TuningRecord], count: int) -> Sequence[Candidate]:
        """At most `count` that have no record yet. None are left if it returns none."""

    @abstractmethod
    def measure(self, candidates: Sequence[Candidate]) -> list[float | None]:
        """Seconds for the rule and then for each candidate; None for one that failed its check."""

    @abstractmethod
    def function(self, candidate: Candidate) -> tirx.PrimFunc: ...

    def describe(self, candidate: Candidate) -> list[str]:
        """The schedule, in lines for people to read."""
        return [str(candidate)]

    def best(self, records: Sequence[TuningRecord]) -> tuple[Candidate, float]:
        """The candidate to use, and its time against the rule's."""
        ratio, candidate = next(iter(standings(records)), (1.0, self.rule))
        return (candidate, ratio) if ratio < _WORTHWHILE_RATIO else (self.rule, 1.0)


def standings(records: Sequence[TuningRecord]) -> list[tuple[float, Candidate]]:
    """Each candidate's time against the rule's, fastest first. One failed check rules it out."""
    ratios = defaultdict(list)
    for record in records:
        ratios[record.choice].append(record.ratio)
    means = [(float(np.mean(found)), candidate) for candidate, found in ratios.items()]
    return sorted((pair for pair in means if np.isfinite(pair[0])), key=lambda pair: pair[0])
