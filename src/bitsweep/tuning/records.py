"""The store of kernel measurements, shared by every model in a results folder."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from bitsweep.compiler.kernels.spec import Choice
from bitsweep.errors import BitsweepError
from bitsweep.files import FORMAT, read_typed_text, record_files
from bitsweep.steplog import log

Candidate = Choice | str
"""A generator's choice, or a MetaSchedule trace as JSON. An empty trace means no tuning."""

_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Record:
    """One candidate for one kernel, and the rule's as timed in the same rounds.

    A candidate that failed its check has no `seconds`.
    """

    kernel: str
    choice: Candidate
    seconds: _Seconds | None
    rule: Candidate
    rule_seconds: _Seconds

    @property
    def ratio(self) -> float:
        return float("inf") if self.seconds is None else self.seconds / self.rule_seconds


_RECORD = TypeAdapter(Record)
_Conditions = Mapping[str, Any]


class RecordStore:
    """One file of JSON lines for each set of conditions under which times compare."""

    def __init__(self, folder: Path, conditions: _Conditions) -> None:
        digest = hashlib.sha256(json.dumps(conditions, sort_keys=True).encode()).hexdigest()
        self._path = folder / f"{digest[:16]}.jsonl"
        self._conditions = conditions
        self._records: dict[str, list[Record]] = defaultdict(list)
        self.all: list[Record] = []
        if self._path.exists():
            self._add(self._path)

    def of(self, kernel: str) -> list[Record]:
        return self._records[kernel]

    def consult(self, places: Sequence[Path], must_match: Sequence[str]) -> list[str]:
        """Also use the records in these files or folders, and return notes for the user."""
        notes = []
        for place in places:
            differences = {
                file: [key for key, own in self._conditions.items() if theirs.get(key) != own]
                for file in record_files(place)
                for theirs in [_conditions_of(file)]
            }
            usable = [file for file, keys in differences.items() if not set(keys) & {*must_match}]
            for file in usable:
                self._add(file)
            if not usable:
                keys = sorted(
                    {key for keys in differences.values() for key in keys} & {*must_match}
                )
                notes.append(f"the tuning records in {place} are unused: {', '.join(keys)} differ")
            elif any("code" in differences[file] for file in usable):
                notes.append(f"tuning records in {place} were measured with other kernel code")
        return notes

    def append(self, record: Record) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            lines = [json.dumps({"format": FORMAT, **asdict(record)})]
            size = file.seek(0, os.SEEK_END)
            if size == 0:
                lines.insert(0, json.dumps({"format": FORMAT, "conditions": self._conditions}))
            elif os.pread(file.fileno(), 1, size - 1) != b"\n":
                # A killed run left half a line, which must not swallow this one.
                lines.insert(0, "")
            file.write("\n".join([*lines, ""]).encode())
            # On a shared disk, the next holder of the lock must find this at the end.
            file.flush()
            os.fsync(file.fileno())
        self._remember(record)

    def _remember(self, record: Record) -> None:
        self._records[record.kernel].append(record)
        self.all.append(record)

    def _add(self, path: Path) -> None:
        # A named folder may be this one, or a copy of it.
        known = set(self.all)
        for number, entry in _entries(path):
            try:
                if "conditions" not in entry:
                    record = _RECORD.validate_python(entry)
                    if record not in known:
                        self._remember(record)
            except ValueError:
                log.info("%s, line %d is no record and is skipped", path, number)


def _entries(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(read_typed_text(path).splitlines(), 1):
        try:
            entry = json.loads(line)
            version = entry["format"]
        except (ValueError, TypeError, KeyError):
            log.info("%s, line %d is incomplete and is skipped", path, number)
            continue
        if version != FORMAT:
            raise BitsweepError(f"{path} has format {version}, which needs a newer bitsweep.")
        yield number, entry


def _conditions_of(path: Path) -> _Conditions:
    _, first = next(_entries(path), (0, {}))
    conditions = first.get("conditions")
    if not isinstance(conditions, dict):
        raise BitsweepError(
            f"{path} does not start with the conditions of its tuning records. "
            "Name an unchanged file or folder from results/tuning/."
        )
    return conditions
