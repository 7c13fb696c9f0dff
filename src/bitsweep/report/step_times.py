"""Where a sweep's own time went."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from bitsweep.results.step_time import StepTime


class RuleTime(NamedTuple):
    """`share` is a percentage of all the steps' seconds, and `steps` has the slowest first."""

    rule: str
    seconds: float
    share: float
    steps: list[StepTime]


def by_rule(steps: Sequence[StepTime]) -> list[RuleTime]:
    """The slowest rule comes first."""
    grouped = defaultdict(list)
    for step in sorted(steps, key=lambda step: -step.seconds):
        grouped[step.rule].append(step)
    total = sum(step.seconds for step in steps)
    times = []
    for rule, members in grouped.items():
        seconds = sum(step.seconds for step in members)
        times.append(RuleTime(rule, seconds, 100 * seconds / total, members))
    return sorted(times, key=lambda time: -time.seconds)
