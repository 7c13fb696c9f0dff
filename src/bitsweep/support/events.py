"""What a running sweep tells its display: a line of JSON for each event, in a file of its own."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import IO, Literal

EVENTS_VARIABLE = "BITSWEEP_EVENTS"


@dataclass(frozen=True)
class Event:
    """A `step` is named by its log.

    The first event has, by rule, the `counts` of its steps and the `seconds` that one took before.
    """

    kind: Literal["planned", "started", "finished", "failed", "progress", "warning"]
    step: str = ""
    rule: str = ""
    text: str = ""
    counts: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)


def step_name(log_path: str | os.PathLike[str]) -> str:
    return os.fspath(log_path).removeprefix("results/").removesuffix(".log")


def has_display() -> bool:
    return os.path.exists(os.environ.get(EVENTS_VARIABLE, ""))


def post(event: Event) -> None:
    # A full disk is reported by the step that needs it.
    with suppress(OSError), open(os.environ[EVENTS_VARIABLE], "a", encoding="ascii") as file:
        file.write(json.dumps(asdict(event)) + "\n")


def new_events(file: IO[bytes]) -> Iterator[Event]:
    while (line := file.readline()).endswith(b"\n"):
        # A line that a full disk cut off runs into the next.
        with suppress(ValueError):
            yield Event(**json.loads(line))
    file.seek(-len(line), os.SEEK_CUR)


class Posting(logging.Handler):
    """For one step's messages to the user."""

    def __init__(self, step: str) -> None:
        super().__init__()
        self._step = step

    def emit(self, record: logging.LogRecord) -> None:
        is_passing = record.levelno < logging.WARNING
        post(Event("progress" if is_passing else "warning", self._step, text=record.getMessage()))
