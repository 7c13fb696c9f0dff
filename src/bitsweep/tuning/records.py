"""The store of kernel measurements, shared by every model in a results folder."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter

from bitsweep.compiler.kernels.spec import Choice
from bitsweep.errors import BitsweepError
from bitsweep.files import FORMAT, read_typed_text, record_files, verdicts_file
from bitsweep.steplog import log
from bitsweep.tuning.verdicts import Verdict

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
_VERDICT = TypeAdapter(Verdict)
_Entry = TypeVar("_Entry")
_Conditions = Mapping[str, Any]
_FIRST_RELEASES_CODE = re.compile(r"[0-9a-f]{16}")
"""That key also hashed the settings and libraries, so it has many values for the same kernels.

They are this release's kernels. A release that changes their speed must stop accepting it.
"""


class RecordStore:
    """One file of JSON lines for each set of conditions under which times compare."""

    def __init__(self, folder: Path, conditions: _Conditions) -> None:
        digest = hashlib.sha256(json.dumps(conditions, sort_keys=True).encode()).hexdigest()
        self._path = folder / f"{digest[:16]}.jsonl"
        self._conditions = conditions
        self._records: dict[str, list[Record]] = defaultdict(list)
        self.all: list[Record] = []
        self.verdicts: list[Verdict] = []
        for file in sorted(folder.glob("*.jsonl")):
            if file != self._path and self._is_inherited(file):
                log.info("%s was written by the first release, and is used too", file)
                self._add(file)
        if self._path.exists() or verdicts_file(self._path).exists():
            self._add(self._path)

    def _is_inherited(self, file: Path) -> bool:
        try:
            theirs = _conditions_of(file)
        except BitsweepError:
            return False
        return theirs != self._conditions and not self._differences(theirs)

    def _differences(self, theirs: _Conditions) -> list[str]:
        is_first = [
            bool(_FIRST_RELEASES_CODE.fullmatch(str(each.get("code"))))
            for each in (theirs, self._conditions)
        ]
        keys = [key for key, own in self._conditions.items() if theirs.get(key) != own]
        return [key for key in keys if key != "code" or is_first != [True, False]]

    def of(self, kernel: str) -> list[Record]:
        return self._records[kernel]

    def consult(self, places: Sequence[Path], must_match: Sequence[str]) -> list[str]:
        """Also use the records in these files or folders, and return notes for the user."""
        notes: list[str] = []
        # This folder's verdicts were measured here, so they count as the newest.
        own, self.verdicts = self.verdicts, []
        for place in places:
            differences = {
                file: self._differences(_conditions_of(file)) for file in record_files(place)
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
        self.verdicts += own
        return notes

    def append(self, record: Record) -> None:
        self._write(self._path, asdict(record))
        self._remember(record)

    def append_verdict(self, verdict: Verdict) -> None:
        self._write(verdicts_file(self._path), asdict(verdict))
        self.verdicts.append(verdict)

    def _write(self, path: Path, entry: Mapping[str, Any]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            lines = [json.dumps({"format": FORMAT, **entry})]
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

    def _remember(self, record: Record) -> None:
        self._records[record.kernel].append(record)
        self.all.append(record)

    def _add(self, path: Path) -> None:
        # A named folder may be this one, or a copy of it.
        known = set(self.all)
        for record in _read(path, _RECORD):
            if record not in known:
                self._remember(record)
        self.verdicts += _read(verdicts_file(path), _VERDICT)


def _read(path: Path, kind: TypeAdapter[_Entry]) -> Iterator[_Entry]:
    for number, entry in _entries(path) if path.exists() else ():
        try:
            if "conditions" not in entry:
                yield kind.validate_python(entry)
        except ValueError:
            log.info("%s, line %d is no record and is skipped", path, number)


def _entries(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(read_typed_text(path).splitlines(), 1):
        try:
            entry = json.loads(line)
            version = entry["format"]
        except (ValueError, TypeError, KeyError, RecursionError):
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
