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
        self._told = time.monotonic()

    @property
    def _is_live(self) -> bool:
        return self._console.is_interactive

    def take(self, event: Event) -> None:
        own = self._running.get(event.step)
        if event.kind == "planned":
            self._left, self.has_started = Counter(event.counts), True
            self._total = self._left.total()
            if self._is_live:
                self._live.start()
        elif event.kind == "started":
            self._running[event.step] = _Running(event.rule, time.monotonic())
        elif event.kind == "warning":
            self._print(f"{event.step}: {event.text}")
        elif own and event.kind == "progress":
            own.progress = event.text
        elif own:
            del self._running[event.step]
            self._left[own.rule] -= 1
            self.has_failed |= event.kind == "failed"
            if event.kind == "finished":
                self._seconds[own.rule].append(time.monotonic() - own.started)
                self._untold[own.rule].append(event.step)
            if self._left[own.rule] <= 0:
                self._sum_up(own.rule)

    def refresh(self) -> None:
        if self._is_live:
            running = [f"  {x}  {own.progress}" for x, own in self._running.items()][:_MOST_SHOWN]
            lines = "\n".join([f"{self._count()} steps done{self._time_left()}", *running])
            self._live.update(Text(lines, no_wrap=True, overflow="ellipsis"), refresh=True)
        elif time.monotonic() > self._told + _LONGEST_SILENCE:
            for rule in list(self._untold):
                self._sum_up(rule)
            steps = self._running.items()
            self._tell(self._due or [f"{x}: {own.progress or 'running'}" for x, own in steps])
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
        """A step is taken to last as long as those of its rule did, or else as the others did."""
        if not (every := [each for own in self._seconds.values() for each in own]):
            return ""
        usual = {rule: fmean(self._seconds.get(rule) or every) for rule in self._left}
        spent = (min(time.monotonic() - x.started, usual[x.rule]) for x in self._running.values())
        left = sum(count * usual[rule] for rule, count in self._left.items()) - sum(spent)
        return f", about {timedelta(seconds=max(round(left), 1))} left"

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
