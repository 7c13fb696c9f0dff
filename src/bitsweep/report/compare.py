"""The real regressions between two sweeps: those that noise and chance do not explain."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from bitsweep.data.kinds.image import ImageKind
from bitsweep.data.kinds.table import kind_of_data
from bitsweep.report.cells import row_name
from bitsweep.report.criteria import known_metrics, watched_metrics
from bitsweep.report.groups import is_tie, machine_of, ratio
from bitsweep.report.history import IDENTITY, StoredSweep
from bitsweep.results.summary import SummaryRow
from bitsweep.support.errors import BitsweepError
from bitsweep.tasks.signal import Signal

_RANKS = {"ok": 3, "emulated": 2, "compiled": 1}


@dataclass
class Comparison:
    """`remarks` name what could not be compared."""

    compared: int = 0
    regressions: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def compare(old: StoredSweep, new: StoredSweep, tolerance: float) -> Comparison:
    """A row may lose the share `tolerance` of its speed."""
    before, after = (
        {tuple(map(row.get, IDENTITY)): row for row in summary.rows} for summary in (old, new)
    )
    if before.keys().isdisjoint(after):
        raise BitsweepError(f"{old.path} and {new.path} have no row in common.")
    result = Comparison()
    if old.versions.get("onnxruntime") != new.versions.get("onnxruntime"):
        result.remarks.append(
            "the versions of ONNX Runtime differ, so times are compared instead of speedups"
        )
        for rows in (before, after):
            rows.update(
                {key: row.model_copy(update={"speedup": None}) for key, row in rows.items()}
            )
    for key, row in before.items():
        if key not in after:
            result.remarks.append(f"{row_name(row)}: not in the new sweep")
            continue
        result.compared += 1
        for is_regression, text in _changes(row, after[key], tolerance):
            (result.regressions if is_regression else result.remarks).append(
                f"{row_name(row)}: {text}"
            )
    return result


def _changes(old: SummaryRow, new: SummaryRow, tolerance: float) -> Iterator[tuple[bool, str]]:
    if _RANKS.get(new.status, 0) < _RANKS.get(old.status, 0):
        yield (
            new.status not in _RANKS,
            f"was {old.status}, and is {new.status}: {new.reason}",
        )
    if old.latency_median_ms and new.latency_median_ms:
        is_disturbed = bool(old.disturbed or new.disturbed)
        if machine_of(old) != machine_of(new):
            yield False, "speed is not compared, as the hardware differs"
        elif ratio(new, old) < 1 - tolerance and not is_tie(new, old):
            times = f"{old.latency_median_ms:.3g} ms, now {new.latency_median_ms:.3g} ms"
            caveat = ", but a timing was disturbed" if is_disturbed else ""
            yield not is_disturbed, f"{ratio(new, old):.2f} of its speed ({times}){caveat}"
        elif is_disturbed:
            yield False, "a timing was disturbed, so a loss of speed could be hidden"
    if old.revision and new.revision and old.revision != new.revision:
        yield False, f"the model's revision was {old.revision}, and is {new.revision}"
    if not (old.images and new.images):
        return
    if reason := _why_other_inputs(old, new):
        yield False, f"accuracy is not compared, as {reason}"
        return
    for name in [metric.name for metric in known_metrics(old) if metric not in Signal.metrics]:
        if old.get(name) is not None and new.get(name) is None:
            yield False, f"{name} is not compared, as the new sweep has none"
    # A score that was set aside decides nothing here either.
    watched = [
        m
        for m in watched_metrics(old.metrics, old, new)
        if m.name in old.metrics or m in Signal.metrics
    ]
    losses = [text for metric in watched if (text := metric.regression(old, new))]
    if not losses and new.collapsed and not old.collapsed:
        losses.append(new.collapsed)
    yield from ((True, text) for text in losses)


def _why_other_inputs(old: SummaryRow, new: SummaryRow) -> str | None:
    if old.inputs_digest and new.inputs_digest:
        return None if old.inputs_digest == new.inputs_digest else "the inputs differ"
    # Without a digest there are only the inputs' names, and rows and windows are just numbered.
    if any(kind_of_data(row.dataset).form != ImageKind.form for row in (old, new)):
        return "a sweep did not record the content of its inputs"
    return None if old.inputs_key == new.inputs_key else "the inputs differ"
