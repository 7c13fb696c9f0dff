"""Rows that may be compared: one model, target and batch on one kind of hardware."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low

from bitsweep.measure.settings import FEWEST_TELLING_ROUNDS
from bitsweep.report.history import IDENTITY, StoredSweep
from bitsweep.results.summary import Line

_LEAST_REAL_RATIO = 1.05
"""Rows are timed at different moments, so less than this is noise whatever their own spread."""
_NOTABLE_DRIFT, _SLOWED = 1.25, 1.5


@dataclass
class Group:
    model: str
    target: str
    batch: int
    machine: str
    lines: list[Line]

    @property
    def title(self) -> str:
        return f"{self.model} on {self.target}, batch {self.batch}"

    @cached_property
    def timed(self) -> list[Line]:
        """Fastest first."""
        timed = [line for line in self.lines if line.latency_median_ms]
        return sorted(timed, key=lambda line: -speed(line)[1])

    @cached_property
    def ranked(self) -> list[Line]:
        """The timed rows that were not disturbed, unless that leaves none of bitsweep's."""
        steady = [line for line in self.timed if not line.disturbed]
        return steady if any(line.passes for line in steady) else self.timed

    def slowed(self) -> Iterator[tuple[Line, float]]:
        """Rows whose time is at odds with their speedup, and how much slower the machine was."""
        rows = [x for x in self.timed if x.speedup and x.rounds >= FEWEST_TELLING_ROUNDS]
        usual = median_low(list(map(_reference_ms, rows)) or [0])
        for line in rows:
            overtaking = [
                _reference_ms(other)
                for other in rows
                if ratio(line, other) > _LEAST_REAL_RATIO
                and median_ms(line) > _LEAST_REAL_RATIO * median_ms(other)
            ]
            if overtaking or _reference_ms(line) > _SLOWED * usual:
                yield line, _reference_ms(line) / min([usual, *overtaking])

    @cached_property
    def noise(self) -> float:
        """The largest ratio between rows that have the same code, which only noise can cause."""
        speeds = defaultdict(list)
        for line in self.timed:
            if line.code_digest and not line.disturbed:
                speeds[line.code_digest].append(speed(line)[1])
        return max((max(alike) / min(alike) for alike in speeds.values()), default=1)

    def is_tie(self, line: Line, other: Line) -> bool:
        return is_same_code(line, other) or is_tie(line, other, max(self.noise, _LEAST_REAL_RATIO))

    @cached_property
    def _reference_ms(self) -> list[float]:
        """ONNX Runtime's time beside each row. Only the machine makes these differ."""
        return [_reference_ms(line) for line in self.timed if line.speedup]

    @property
    def drift(self) -> float:
        """How many times as fast the machine was for one row as for another, at most."""
        return max(self._reference_ms, default=1) / min(self._reference_ms, default=1)

    @cached_property
    def plotted(self) -> list[Line]:
        """The rows whose time the table shows."""
        return [line for line in self.timed if not line.is_slowed]

    @cached_property
    def _by_choice(self) -> dict[tuple[str, str, str], Line]:
        return {(line.sweep, line.precision, line.passes): line for line in self.timed}

    def sibling(
        self, line: Line, precision: str | None = None, passes: str | None = None
    ) -> Line | None:
        """The timed row of the same sweep that differs only in this."""
        return self._by_choice.get((line.sweep, precision or line.precision, passes or line.passes))

    @cached_property
    def effects(self) -> list[tuple[Line, Line]]:
        """Each row whose pass list was made from another, with the row of that one."""
        pairs = ((line, self.sibling(line, passes=line.base)) for line in self.timed if line.base)
        return [(line, base) for line, base in pairs if base]


def merged(summaries: Sequence[StoredSweep]) -> list[Line]:
    """Each row is told its sweep. Among several, its library's path starts from where we stand.

    A row that a sweep took over from an earlier one is there only once.
    """

    def measurement(line: Line) -> tuple[object, ...]:
        return *map(line.get, IDENTITY), line.latency_median_ms

    lines, seen = [], {measurement(line) for summary in summaries for line in summary.lines}
    for summary in summaries:
        name = (summary.label or str(summary.path.parent)) if len(summaries) > 1 else ""
        origin: dict[str, object] = {
            "sweep": name,
            "folder": summary.path.parent,
            "command": summary.command,
        }
        origin |= {"sweep_float_layers": summary.float_layers}
        earlier = [line for line in summary.earlier if measurement(line) not in seen]
        seen.update(map(measurement, earlier))
        lines += [line.model_copy(update=origin) for line in summary.lines]
        lines += [line.model_copy(update=origin | {"is_earlier": True}) for line in earlier]
    return lines


def machine_of(line: Line) -> str:
    if not (hardware := line.hardware):
        return str(line.cpu or "")
    features, threads = len(hardware.vector_features), line.threads or 1
    name = hardware.gpu or f"{hardware.cpu} ({hardware.cpu_id}; {features} vector features)"
    return f"{name}, {threads} threads" if threads > 1 else f"{name}, 1 thread"


def grouped(lines: Sequence[Line]) -> list[Group]:
    """A row without times goes with the timed rows of its own sweep."""

    def subject(line: Line) -> tuple[str, str, int]:
        return line.model, line.target, line.batch

    machines = {(line.sweep, subject(line)): name for line in lines if (name := machine_of(line))}
    members = defaultdict(list)
    for line in lines:
        machine = machine_of(line) or machines.get((line.sweep, subject(line)), "")
        members[*subject(line), machine].append(line)
    return [Group(*key, rows) for key, rows in members.items()]


def drift_warning(groups: Sequence[Group]) -> list[str]:
    drift = max((group.drift for group in groups), default=1)
    text = (
        f"The machine ran up to {drift:.1f} times as fast for some rows as for others, so compare "
        "rows by their speedup, not by their milliseconds."
    )
    return [text] if drift > _NOTABLE_DRIFT else []


def median_ms(line: Line) -> float:
    """Of a row that was timed."""
    return line.latency_median_ms or math.nan


def _reference_ms(line: Line) -> float:
    return (line.speedup or math.nan) * median_ms(line)


def speed(line: Line) -> tuple[float, float, float]:
    """Low, middle and high. The paired speedup where there is one, since it cancels drift."""
    if line.speedup:
        middle = line.speedup
        return line.speedup_low or middle, middle, line.speedup_high or middle
    middle = median_ms(line)
    return (
        1 / (line.latency_high_ms or middle),
        1 / middle,
        1 / (line.latency_low_ms or middle),
    )


def ratio(line: Line, other: Line) -> float:
    """How many times as fast as the other."""
    return speed(line)[1] / speed(other)[1]


def is_well_timed(line: Line) -> bool:
    """Whether its time can tell a cause from noise. The first summaries did not count rounds."""
    is_brief = 0 < line.rounds < FEWEST_TELLING_ROUNDS
    return bool(line.latency_median_ms) and not line.disturbed and not is_brief


def is_same_code(line: Line, other: Line) -> bool:
    return bool(line.code_digest) and line.code_digest == other.code_digest


def is_tie(line: Line, other: Line, least_ratio: float = _LEAST_REAL_RATIO) -> bool:
    (low, _, high), (other_low, _, other_high) = speed(line), speed(other)
    overlaps = low <= other_high and other_low <= high
    return overlaps or abs(math.log(ratio(line, other))) < math.log(least_ratio)
