"""search.json and onnxruntime.json: how a mixed precision and a baseline's file were chosen."""

from dataclasses import dataclass

from bitsweep.results.record import Fields, Result


class TriedWidths(Fields):
    """`pick` holds an index into the search's `widths` for each layer."""

    pick: tuple[int, ...]
    expected_drop: float


class MixedSearch(Result):
    """`costs` and `sensitivities` hold a figure by layer for each of the `widths`; 32 is float.

    `expected_drop` is the final file's, on the inputs that it is `judged_on`. The models that were
    `tried` ran on those that it is `chosen_on`. A signal-to-noise ratio drops from its limit.
    """

    metric: str = "top1"
    limit_met: bool
    expected_drop: float
    notes: list[str]
    judged_on: list[str] = []
    chosen_on: list[str] = []
    widths: list[tuple[int, int]] = []
    costs: list[dict[str, float]] = []
    sensitivities: list[dict[str, float]] = []
    chosen: tuple[int, ...] = ()
    tried: list[TriedWidths] = []

    @property
    def limit(self) -> float:
        return float(self.settings["mixed"]["least_snr_db" if self.metric == "snr_db" else "limit"])


@dataclass(frozen=True)
class Trial:
    """One quantizer's file: its best time, and its distance from the float model."""

    quantizer: str
    ms: float
    snr_db: float


class BaselineTrials(Result):
    chosen: str
    tried: list[Trial]
    failed: dict[str, str] = {}
