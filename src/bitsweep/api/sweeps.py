"""A sweep from Python's values."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from bitsweep.cli.run import run_sweep
from bitsweep.report.cells import row_name
from bitsweep.report.dataframe import as_dataframe
from bitsweep.report.history import read_summary
from bitsweep.support.errors import BitsweepError, ConfigError
from bitsweep.support.files import fingerprint
from bitsweep.sweep.config.overrides import quoted
from bitsweep.sweep.config.resolve import resolve_sweep, warn_of_unused_file
from bitsweep.sweep.workflow import paths


def run(values: Mapping[str, Any]) -> pandas.DataFrame:
    sweep = resolve_sweep(list(overrides_of(values)), warn_of_unused_file)
    before = fingerprint(summary := Path(paths.SUMMARY_JSON))
    if not run_sweep(sweep):
        return as_dataframe(paths.RESULTS)
    rows = read_summary(summary).rows if fingerprint(summary) != before else []
    causes = [f"{row_name(x)}: {x.reason}" for x in rows if x.status == "failed"]
    others = f'load_results("{paths.RESULTS}") has the other rows.'
    stopped = f"The sweep did not finish. {paths.WORKFLOW_LOG} says why."
    raise BitsweepError("\n".join([*causes, others]) if causes else stopped)


def overrides_of(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from overrides_of(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={_written(f'{prefix}{key}', value)}"


def _written(key: str, value: object) -> str:
    """In Hydra's grammar, where text stays text."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, str | os.PathLike):
        return quoted(os.fspath(value))
    if isinstance(value, list | tuple | range):
        return f"[{','.join(_written(key, item) for item in value)}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_written(key, x)}" for name, x in value.items()) + "}"
    if value is None or isinstance(value, bool | int | float):
        return "null" if value is None else str(value).lower()
    raise ConfigError(
        f"{key}: a {type(value).__name__} is no setting. Give text, a path, a number, or a list "
        "or dict of those. A model is given by its name or its file."
    )
