"""Which rows of earlier sweeps are still what this sweep's settings would make of them."""

import hashlib
import inspect
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from bitsweep.results.provenance import Provenance
from bitsweep.results.summary import RowName
from bitsweep.support.errors import BitsweepError
from bitsweep.support.stamps import changed_since_stamp, stamp
from bitsweep.sweep.config.schema import Sweep
from bitsweep.sweep.rows import Row
from bitsweep.sweep.workflow import paths

RowKey = Callable[[Row], str]


def row_keys(workflow: Any) -> RowKey:
    """A row's key hashes its rules' own params, which is what Snakemake reruns them for."""
    from snakemake.iocontainers import Wildcards

    @cache
    def params(rule_name: str, output: str) -> str:
        rule = workflow.get_rule(rule_name)
        wildcards = Wildcards(fromdict=rule.get_wildcards(output))
        settings = filter(_is_setting, rule.params)
        values = [param(wildcards) if callable(param) else param for param in settings]
        return json.dumps(values, default=str)

    def key(row: Row) -> str:
        texts = (params(step.name, row.path(step.output)) for step in row.steps())
        return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]

    return key


def _is_setting(param: object) -> bool:
    """Snakemake reruns nothing for a param that is a function of the job's resources."""
    return not (callable(param) and "resources" in inspect.signature(param).parameters)


def record(row: Row, key: str) -> None:
    """For a row that has just been finished, or found up to date."""
    path = Path(row.path(paths.PROVENANCE))
    if [stored.key for stored in _readable([path])] != [key] or changed_since_stamp(
        str(path)
    ) != []:
        Provenance(settings={}, row=RowName(**dict(row)), key=key).write(path)
        stamp(str(path), row.results())


def recorded(sweep: Sweep) -> Iterator[Provenance]:
    """Of every finished row that has one of the sweep's models, targets and batches."""
    for model in sweep.axes.models:
        folders = (Path(paths.RESULTS, tree, model) for tree in ("runs", "baselines"))
        files = (
            file for folder in folders for file in folder.glob(f"*/*/*/*/{paths.PROVENANCE_FILE}")
        )
        for provenance in _readable(sorted(files)):
            if (
                provenance.row.target in sweep.axes.targets
                and provenance.row.batch in sweep.axes.batches
            ):
                yield provenance


def earlier_rows(sweep: Sweep, key: RowKey) -> list[Row]:
    """Files that several rows share may yet be made again by this sweep: see `is_intact`."""
    current, rows = {row.path(paths.PROVENANCE) for row in sweep.rows()}, []
    for provenance in recorded(sweep):
        # Its precision or pass list may be gone from the configuration.
        with suppress(BitsweepError):
            row = sweep.row_called(provenance.row)
            path = row.path(paths.PROVENANCE)
            is_same = path not in current and not row.unsupported and key(row) == provenance.key
            if is_same and is_intact(row, Path(path).parent):
                rows.append(row)
    return rows


def is_intact(row: Row, folder: Path = Path(paths.RESULTS)) -> bool:
    """Its results under the folder, and the user's files that their steps read, are unchanged."""
    logs = [row.path(step.log) for step in row.steps()]
    changed = changed_since_stamp(row.path(paths.PROVENANCE))
    return (
        changed is not None
        and not any(Path(file).is_relative_to(folder) for file in changed)
        and all(changed_since_stamp(log) == [] for log in logs if Path(log).is_relative_to(folder))
    )


def _readable(files: Iterable[Path]) -> Iterator[Provenance]:
    """A row without a sound record is only left out of the answer."""
    for file in files:
        with suppress(BitsweepError, OSError):
            yield Provenance.read(file)
