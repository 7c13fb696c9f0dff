"""The tasks, and with them the metrics. A model that states none gets the first that fits."""

from collections.abc import Sequence

from bitsweep.results.accuracy import Scores
from bitsweep.results.model import ModelInfo
from bitsweep.support.errors import require_known
from bitsweep.tasks.classification import Classification
from bitsweep.tasks.language import Language
from bitsweep.tasks.metric import Metric
from bitsweep.tasks.signal import Signal
from bitsweep.tasks.task import Task

TASKS: list[type[Task]] = [Classification, Language, Signal]


def task_of(model: ModelInfo) -> type[Task]:
    if model.task:
        return task_named(model.task.name)
    return next(task for task in TASKS if task.fits(model))


def task_named(name: str) -> type[Task]:
    named = {task.name: task for task in TASKS if task.name}
    require_known("task.name", name, named)
    return named[name]


def all_metrics() -> dict[str, Metric]:
    """By name. Where a row has several, the first says most."""
    return {metric.name: metric for task in TASKS for metric in task.metrics}


def metric_of(scores: Scores) -> Metric | None:
    """That of the column `score`. A user's is rebuilt from what the row stores."""
    if scores.metric and (terms := scores.metric_terms):
        return Metric(scores.metric, terms.title, terms.unit, terms.direction)
    return all_metrics().get(scores.metric or "")


def metrics_named(names: Sequence[str], scores: Scores | None = None) -> list[Metric]:
    """With a row's `scores`, its user's metric is found too."""
    own = metric_of(scores) if scores else None
    known = all_metrics() | ({own.name: own} if own else {})
    return [known[name] for name in names if name in known]
