"""The store of kernel measurements, shared by every model in a results folder."""

from __future__ import annotations

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from bitsweep.compiler.ir.kernel import Choice
from bitsweep.results.record import Document, Record
from bitsweep.results.tuning import (
    Conditions,
    StoredChoice,
    StoredTrial,
    Verdict,
    record_files,
    verdicts_file,
)
from bitsweep.support.errors import BitsweepError

Candidate = Choice | str
"""A generator's choice, or a MetaSchedule trace as JSON. An empty trace means no tuning."""
ChoiceReader = Callable[[StoredChoice], Choice]
"""A backend's `stored_choice`."""


@dataclass(frozen=True)
class TuningRecord:
    """One candidate for one kernel, and the rule's as timed in the same rounds.

    A candidate that failed its check has no `seconds`.
    """

    kernel: str
    choice: Candidate
    seconds: float | None
    rule: Candidate
    rule_seconds: float

    @property
    def ratio(self) -> float:
        return float("inf") if self.seconds is None else self.seconds / self.rule_seconds

    def stored(self) -> StoredTrial:
        return StoredTrial(**asdict(self))

    @staticmethod
    def of(stored: StoredTrial, stored_choice: ChoiceReader) -> TuningRecord:
        choice, rule = (
            c if isinstance(c, str) else stored_choice(c) for c in (stored.choice, stored.rule)
        )
        return TuningRecord(stored.kernel, choice, stored.seconds, rule, stored.rule_seconds)


_Entry = TypeVar("_Entry")


class RecordStore:
    """One file of JSON lines for each set of conditions under which times compare."""

    def __init__(self, folder: Path, conditions: Document, stored_choice: ChoiceReader) -> None:
        digest = hashlib.sha256(json.dumps(conditions, sort_keys=True).encode()).hexdigest()
        self._path = folder / f"{digest[:16]}.jsonl"
        self._conditions, self._stored_choice = conditions, stored_choice
        self._records: dict[str, list[TuningRecord]] = defaultdict(list)
        self.all: list[TuningRecord] = []
        self.verdicts: list[Verdict] = []
        if self._path.exists() or verdicts_file(self._path).exists():
            self._add(self._path)

    def _differences(self, theirs: Document) -> list[str]:
        return [key for key, ours in self._conditions.items() if theirs.get(key) != ours]

    def of(self, kernel: str) -> list[TuningRecord]:
        return self._records[kernel]

    def consult(self, paths: Sequence[Path], must_match: Sequence[str]) -> list[str]:
        """Also use the records in these files or folders, and return notes for the user."""
        notes: list[str] = []
        # This folder's verdicts were measured here, so they count as the newest.
        measured_here, self.verdicts = self.verdicts, []
        for path in paths:
            differences = {
                file: self._differences(_conditions_of(file)) for file in record_files(path)
            }
            usable = [file for file, keys in differences.items() if not set(keys) & {*must_match}]
            for file in usable:
                self._add(file)
            if not usable:
                keys = sorted(
                    {key for keys in differences.values() for key in keys} & {*must_match}
                )
                notes.append(f"the tuning records in {path} are unused: {', '.join(keys)} differ")
            elif any("code" in differences[file] for file in usable):
                notes.append(f"tuning records in {path} were measured with other kernel code")
        self.verdicts += measured_here
        return notes

    def append(self, record: TuningRecord) -> None:
        self._write(self._path, record.stored())
        self._remember(record)

    def append_verdict(self, verdict: Verdict) -> None:
        self._write(verdicts_file(self._path), verdict)
        self.verdicts.append(verdict)

    def _write(self, path: Path, entry: Record) -> None:
        with FileLock(path.with_name(".lock")), path.open("ab+") as file:
            lines = [entry.as_json()]
            size = file.seek(0, os.SEEK_END)
            if size == 0:
                lines.insert(0, Conditions(conditions=self._conditions).as_json())
            elif os.pread(file.fileno(), 1, size - 1) != b"\n":
                # A killed run left half a line, which must not swallow this one.
                lines.insert(0, "")
            file.write("\n".join([*lines, ""]).encode())
            # On a shared disk, the next holder of the lock must find this at the end.
            file.flush()
            os.fsync(file.fileno())

    def _remember(self, record: TuningRecord) -> None:
        self._records[record.kernel].append(record)
        self.all.append(record)

    def _add(self, path: Path) -> None:
        def parse(line: bytes) -> TuningRecord:
            return TuningRecord.of(StoredTrial.parse(line, path), self._stored_choice)

        # A named folder may be this one, or a copy of it.
        known = set(self.all)
        for record in _read(path, parse):
            if record not in known:
                self._remember(record)
        self.verdicts += _read(verdicts_file(path), lambda line: Verdict.parse(line, path))


def _read(path: Path, parse: Callable[[bytes], _Entry]) -> Iterator[_Entry]:
    """A line that is no such entry, as one that a kill cut off, is skipped."""
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            yield parse(line)


def _conditions_of(path: Path) -> Document:
    if first := next(_read(path, lambda line: Conditions.parse(line, path)), None):
        return first.conditions
    raise BitsweepError(
        f"{path} does not start with the conditions of its tuning records. "
        "Name an unchanged file or folder from results/tuning/."
    )


def closest_verdict(
    verdicts: Sequence[Verdict], model: str, passes: str, choices: str
) -> Verdict | None:
    """The model's newest: on these choices if there is one, and then under these passes."""
    of_model = [verdict for verdict in reversed(verdicts) if verdict.model == model]
    return max(
        of_model,
        key=lambda verdict: (verdict.choices == choices, verdict.passes == passes),
        default=None,
    )
