"""How long a step of the workflow took, kept beside its log."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from bitsweep.results.record import Record


class StepTime(Record):
    """`step` is named by its log. `cpu_seconds` counts all its threads and child processes."""

    step: str
    rule: str
    seconds: float
    cpu_seconds: float

    @staticmethod
    def path(log: str) -> Path:
        return Path(log).with_suffix(".seconds")

    @classmethod
    def of_logs(cls, logs: Iterable[str]) -> Iterator[Self]:
        """A step that never finished has none."""
        for path in map(cls.path, dict.fromkeys(logs)):
            with suppress(OSError, ValueError):
                yield cls.parse(path.read_bytes(), path)
