"""Checks a model's `task` before any work, and fingerprints the files that it names."""

import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from bitsweep.data.class_names import read_class_names
from bitsweep.data.sentences.settings import TextOptions
from bitsweep.data.sentences.tokenizer import tokenizer_file, tokenizer_files
from bitsweep.results.task import StatedTask
from bitsweep.support.errors import BitsweepError, ConfigError
from bitsweep.support.files import fingerprint
from bitsweep.support.user_code import code_state
from bitsweep.tasks.table import task_named


def resolve_task(name: str, task: StatedTask | None, is_chosen: bool) -> dict[str, Any]:
    """ResolvedModel's fields. A mistake in a model that the sweep does not use stops nothing."""
    if task is None:
        return {}
    try:
        return _resolved(task)
    except (BitsweepError, OSError) as error:
        if is_chosen:
            raise ConfigError(f"config/model/{name}.yaml: {error}") from error
        return {"task": task}


def _resolved(task: StatedTask) -> dict[str, Any]:
    _require_options(task)
    files = []
    if isinstance(task.classes, str):
        task = task.model_copy(update={"classes": read_class_names(_absolute(task.classes))})
    if (name := TextOptions.of(task).tokenizer) and (
        not name.startswith("hf:") or os.path.isdir(name[3:])
    ):
        path = _absolute(name.removeprefix("hf:"))
        if not (file := tokenizer_file(str(path))).is_file():
            raise BitsweepError(
                f"task.tokenizer: {file} does not exist. Give hf:NAME, or a tokenizer.json."
            )
        files += tokenizer_files(file)
        task = task.model_copy(update={"options": task.options | {"tokenizer": str(file)}})
    return {
        "task": task,
        "task_files": tuple(map(fingerprint, files)),
        "task_code": code_state(task.options),
    }


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _require_options(task: StatedTask) -> None:
    options = task_named(task.name).Options
    try:
        options.model_validate(task.options)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, ("task", *first["loc"][:1])))
        if first["type"] == "extra_forbidden" and len(first["loc"]) == 1:
            keys = ", ".join(("name", "classes", *options.model_fields))
            raise BitsweepError(f"{key} is unknown. The keys of {task.name} are {keys}.") from error
        raise BitsweepError(f"{key}: {first['msg'].removeprefix('Value error, ')}") from error
