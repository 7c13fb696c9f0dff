"""A sweep's progress: one live line on a terminal, and elsewhere a line for each finished step."""

import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import timedelta
from statistics import fmean

from rich.console import Console
from rich.live import Live
from rich.text import Text

from bitsweep.support.events import Event

_SHORTEST_SILENCE, _LONGEST_SILENCE = 15, 60
_MOST_SHOWN = 4


@dataclass
class _Running:
    rule: str
    started: float
    progress: str = ""


class Display:
    """Without a terminal, steps that finish close together share their line."""

    def __init__(self) -> None:
        self.has_started = self.has_failed = False
        self._console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False)
        self._live = Live(console=self._console, transient=True, auto_refresh=False)
        self._left: Counter[str] = Counter()
        self._total = 0
        self._running: dict[str, _Running] = {}
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._untold: dict[str, list[str]] = defaultdict(list)
        self._due: list[str] = []
        self._earlier: dict[str, float] = {}
        self._told = self._planned = time.monotonic()

    @property
    def _is_live(self) -> bool:
        return self._console.is_interactive

    def take(self, event: Event) -> None:
        step = self._running.get(event.step)
        if event.kind == "planned":
            self._left, self.has_started = Counter(event.counts), True
            self._total = self._left.total()
            self._earlier, self._planned = event.seconds, time.monotonic()
            if self._is_live:
                self._live.start()
        elif event.kind == "started":
            self._running[event.step] = _Running(event.rule, time.monotonic())
        elif event.kind == "warning":
            self._print(f"{event.step}: {event.text}")
        elif step and event.kind == "progress":
            step.progress = event.text
        elif step:
            del self._running[event.step]
            self._left[step.rule] -= 1
            self.has_failed |= event.kind == "failed"
            if event.kind == "finished":
                self._seconds[step.rule].append(time.monotonic() - step.started)
                self._untold[step.rule].append(event.step)
            if self._left[step.rule] <= 0:
                self._sum_up(step.rule)

    def refresh(self) -> None:
        steps = self._running.items()
        if self._is_live:
            running = [f"  {name}  {step.progress}" for name, step in steps][:_MOST_SHOWN]
            lines = "\n".join([f"{self._count()} steps done{self._time_left()}", *running])
            self._live.update(Text(lines, no_wrap=True, overflow="ellipsis"), refresh=True)
        elif time.monotonic() > self._told + _LONGEST_SILENCE:
            for rule in list(self._untold):
                self._sum_up(rule)
            self._tell(
                self._due or [f"{name}: {step.progress or 'running'}" for name, step in steps]
            )
        elif time.monotonic() > self._told + _SHORTEST_SILENCE:
            self._tell(self._due)

    def close(self) -> None:
        self._live.stop()
        for rule in list(self._untold):
            self._sum_up(rule)
        self._tell(self._due)

    def _count(self) -> str:
        return f"{self._total - self._left.total()}/{self._total}"

    def _time_left(self) -> str:
        """A step is taken to last as long as its rule's did, now or in an earlier sweep.

        One of a rule that has never run is taken to last as long as the others did.
        """
        finished = [seconds for times in self._seconds.values() for seconds in times]
        if not (known := finished or list(self._earlier.values())):
            return ""
        means = self._earlier | {rule: fmean(times) for rule, times in self._seconds.items()}
        expected = {rule: means.get(rule, fmean(known)) for rule in self._left}
        now, running = time.monotonic(), self._running.values()
        spent = sum(min(now - step.started, expected[step.rule]) for step in running)
        left = sum(count * expected[rule] for rule, count in self._left.items()) - spent
        worked = sum(finished) + sum(now - step.started for step in running)
        side_by_side = max(worked / max(now - self._planned, 1), 1)
        return f", about {timedelta(seconds=max(round(left / side_by_side), 1))} left"

    def _sum_up(self, rule: str) -> None:
        if (steps := self._untold.pop(rule, None)) and not self._is_live:
            subject = steps[0] if len(steps) == 1 else f"{rule}, {len(steps)} steps"
            self._due.append(f"{subject}: {sum(self._seconds[rule][-len(steps) :]):.0f} s")

    def _tell(self, texts: list[str]) -> None:
        if texts:
            self._print(f"[{self._count()}] {'; '.join(texts)}")
        self._due = []

    def _print(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)
        self._told = time.monotonic()
