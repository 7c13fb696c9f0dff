"""A model with the task that its file states laid over its library's."""

from pathlib import Path

from bitsweep.data.class_names import read_class_names
from bitsweep.results.model import ModelInfo
from bitsweep.results.task import StatedTask


def with_task(model: ModelInfo, stated: StatedTask | None) -> ModelInfo:
    """The task's classes are then names, and the same as the model's."""
    if not (task := stated.over(model.task) if stated else model.task):
        return model
    names = read_class_names(Path(task.classes)) if isinstance(task.classes, str) else task.classes
    names = names or model.class_names
    return model.model_copy(
        update={"task": task.model_copy(update={"classes": names}), "class_names": names}
    )
