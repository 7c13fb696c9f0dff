"""The tasks, and with them the metrics. A model gets the first task that fits it."""

from collections.abc import Sequence

from bitsweep.results.model import ModelInfo
from bitsweep.tasks.classification import Classification
from bitsweep.tasks.language import Language
from bitsweep.tasks.metric import Metric
from bitsweep.tasks.signal import Signal
from bitsweep.tasks.task import Task

TASKS: list[type[Task]] = [Classification, Language, Signal]


def task_of(model: ModelInfo) -> type[Task]:
    return next(task for task in TASKS if task.fits(model))


def all_metrics() -> dict[str, Metric]:
    """By name. Where a row has several, the first says most."""
    return {metric.name: metric for task in TASKS for metric in task.metrics}


def metrics_named(names: Sequence[str]) -> list[Metric]:
    return [metric for name in names if (metric := all_metrics().get(name))]
