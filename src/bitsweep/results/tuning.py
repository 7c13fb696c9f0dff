"""choices.json, and the lines of the tuning records and of the verdicts beside them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from bitsweep.results.record import Document, Fields, Record, Result
from bitsweep.support.errors import BitsweepError

_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
StoredChoice = dict[str, bool | int | str]
_GEMM_FIELDS = {
    "pixels": "fragments_down",
    "blocks": "fragments_across",
    "chunks": "warps_down",
    "parts": "warps_across",
}
_GPU_FIELDS = {
    "gemm": _GEMM_FIELDS,
    "mma": _GEMM_FIELDS,
    "wgmma": _GEMM_FIELDS,
    "one-row": {"chunks": "warps"},
    "normalize": {"chunks": "warps"},
}
_RENAMED = {"one-row": "GEMV", "product": "batched matmul", "window": "pooling"}


def _to_format_2(choices: Iterable[StoredChoice | str]) -> None:
    """In format 1 every algorithm had the same fields, which meant other things on a GPU.

    A choice does not name its backend, so it gets both names. Each algorithm reads only its own.
    """
    for choice in choices:
        if isinstance(choice, dict):
            algorithm = str(choice["algorithm"])
            choice["algorithm"] = _RENAMED.get(algorithm, algorithm)
            names = _GPU_FIELDS.get(algorithm, {})
            choice.update({new: choice[old] for old, new in names.items() if old in choice})


def _trial_by_algorithm(trial: Document) -> None:
    _to_format_2([trial["choice"], trial["rule"]])


def _choices_by_algorithm(document: Document) -> None:
    _to_format_2(document["choices"].values())
    for trial in document["records"]:
        _trial_by_algorithm(trial)


class Conditions(Record):
    """The first line of a file. Times compare only under the same conditions."""

    conditions: Document


class StoredTrial(Record):
    """A candidate that failed its check has no `seconds`. Text is a MetaSchedule trace."""

    MIGRATIONS = (_trial_by_algorithm,)

    kernel: str
    choice: StoredChoice | str
    seconds: _Seconds | None
    rule: StoredChoice | str
    rule_seconds: _Seconds


class Verdict(Record):
    """Whether a model's tuned kernels made it faster as a whole.

    `model`, `passes` and `choices` are digests. `ratio` is tuned over untuned time.
    """

    model: str
    passes: str
    choices: str
    ratio: float
    kept: Literal["tuned", "untuned"]


class WholeModel(Fields):
    ratio: float
    kept: Literal["tuned", "untuned"]
    untuned_ms: list[float] = []
    tuned_ms: list[float] = []


class Choices(Result):
    """The generators' `choices` and MetaSchedule's `schedules`, by the key of their kernel."""

    MIGRATIONS = (_choices_by_algorithm,)

    kernels: int
    tuned_kernels: int
    choices: dict[str, StoredChoice]
    schedules: dict[str, str]
    whole_model: WholeModel | None
    notes: list[str]
    records: list[StoredTrial]


def record_files(path: Path) -> list[Path]:
    """The tuning records that a path names: a file, or a tuning, results or project folder."""
    if path.is_file():
        return [path]
    for folder in (path, path / "tuning", path / "results/tuning"):
        if files := sorted(folder.glob("[!.]*.[jJ][sS][oO][nN][lL]")):
            return files
    problem = "holds no tuning records" if path.exists() else "does not exist"
    raise BitsweepError(f"{path} {problem}. Name the results/tuning folder of a tuned sweep.")


def verdicts_file(records: Path) -> Path:
    """Where the whole-model comparisons of a file of tuning records lie."""
    return records.with_suffix(".verdicts")
