"""What a search leaves for people to read: the schedules, their source, and its progress."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bitsweep.compiler.context import Context
from bitsweep.support.files import atomically, write_text
from bitsweep.support.tables import write_table
from bitsweep.tuning.records import Candidate, TuningRecord
from bitsweep.tuning.search import Search
from bitsweep.tuning.task import TuningTask

_KERNELS_WITH_SOURCE = 3

_Point = tuple[int, str, str, float | None, float | None]
_COLUMNS = ("trial", "kernel", "candidate", "time_against_rule", "estimated_model_ms")


def write_search_log(
    search: Search,
    chosen: Mapping[TuningTask, Candidate],
    untuned_seconds: float | None,
    context: Context,
    folder: Path,
) -> None:
    tasks = sorted(search.tasks, key=lambda task: -task.seconds)
    lines = []
    for task in tasks:
        candidate, records = chosen.get(task, task.rule), search.records(task)
        ratio = 1 if candidate == task.rule else task.best(records)[1]
        lines.append(f"{task.label}: {len(records)} trials, {ratio:.3f} of the rule's time")
        lines += [f"    {line}" for line in task.describe(candidate)]
    write_text(folder / "schedules.txt", "".join(f"{line}\n" for line in lines))
    for task in tasks[:_KERNELS_WITH_SOURCE]:
        function = task.function(chosen.get(task, task.rule)).with_attr("global_symbol", task.label)
        write_text(folder / f"{task.key}.tir", function.script())
        suffix, source = context.backend.source(function, context.target)
        write_text(folder / f"{task.key}{suffix}", source)
    write_table(folder / "progress.csv", _COLUMNS, points := _progress(search, untuned_seconds))
    if untuned_seconds is not None:
        _plot([1000 * untuned_seconds, *(point[-1] for point in points)], folder / "progress.svg")


def _progress(search: Search, untuned_seconds: float | None) -> list[_Point]:
    """After each trial: the untuned model's time, less what the best candidates so far save."""
    seen: dict[TuningTask, list[TuningRecord]] = defaultdict(list)
    saved: dict[TuningTask, float] = {}
    points: list[_Point] = []
    for trial, (task, record) in enumerate(search.history(), 1):
        seen[task].append(record)
        saved[task] = task.seconds * (1 - task.best(seen[task])[1])
        estimate = untuned_seconds and round(1000 * (untuned_seconds - sum(saved.values())), 5)
        name = "MetaSchedule" if isinstance(record.choice, str) else str(record.choice)
        points.append(
            (trial, task.label, name, record.seconds and round(record.ratio, 4), estimate)
        )
    return points


def _plot(milliseconds: list[float | None], path: Path) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.step(range(len(milliseconds)), [value or 0 for value in milliseconds], where="post")
    axes.set(xlabel="trials", ylabel="estimated time with the best so far (ms)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    with atomically(path) as partial:
        figure.savefig(partial, metadata={"Date": None})
