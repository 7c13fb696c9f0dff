"""Whether a model's tuned kernels made it faster as a whole, kept beside the tuning records."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Verdict:
    """`model`, `passes` and `choices` are digests. `ratio` is tuned over untuned time."""

    model: str
    passes: str
    choices: str
    ratio: float
    kept: Literal["tuned", "untuned"]


def closest_verdict(
    verdicts: Sequence[Verdict], model: str, passes: str, choices: str
) -> Verdict | None:
    """The model's newest: on these choices if there is one, and then under these passes."""
    own = [each for each in reversed(verdicts) if each.model == model]
    return max(own, key=lambda each: (each.choices == choices, each.passes == passes), default=None)
