"""reference.json and accuracy.json: the float model's answers, and a row's scores."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from bitsweep.results.predictions import Example
from bitsweep.results.record import Fields, Outcome, Result

_Hits = Annotated[str, Field(pattern=r"^([0-9a-fA-F]{2})*$")]
"""One bit for each input, in hexadecimal."""


class Reference(Result):
    """The float model's answer for each input, and its likeliest classes with their chances.

    Files beside it hold the prepared images, if it `has_pixels`, and the outputs of the first
    batches, at `output_offsets`.
    """

    top1_classes: list[int] | None
    leading_classes: list[list[int]] = []
    leading_chances: list[list[float]] = []
    has_pixels: bool = False
    output_offsets: list[int] = []


class MetricTerms(Fields):
    """Of a user's metric, so that a report needs none of their code."""

    title: str
    unit: str = ""
    direction: Literal[1, -1] = 1
    tolerance: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None


class Scores(Fields):
    """Shares are in percent. `doubt` is on a score that may decide nothing.

    `score` is in the task's own `metric`, and `score_change` is from the float model's.
    `hits` are those of top-1 if there is one, and otherwise of agreement. `further` holds the
    figures that have no column here, by the names that a column would have.
    It `counts_decisions` if changed decisions were counted in every output, and mean something.
    """

    dataset: str | None = None
    images: int | None = None
    inputs_digest: str | None = None
    metric: str | None = None
    metric_terms: MetricTerms | None = None
    score: float | None = None
    score_change: float | None = None
    score_change_low: float | None = None
    score_change_high: float | None = None
    top1: float | None = None
    top1_low: float | None = None
    top1_high: float | None = None
    top1_change: float | None = None
    top1_change_low: float | None = None
    top1_change_high: float | None = None
    top5: float | None = None
    agreement: float | None = None
    snr_db: float | None = None
    perplexity: float | None = None
    reference_perplexity: float | None = None
    kl_divergence: float | None = None
    top_token_agreement: float | None = None
    hits: _Hits | None = None
    agreement_hits: _Hits | None = None
    counts_decisions: bool = False
    doubt: str | None = None
    further: dict[str, float] = {}

    def get(self, column: str) -> Any:
        """For a column whose name is data, such as a metric's."""
        figures: dict[str, float] = {}
        if self.metric and self.score is not None:
            figures[self.metric] = self.score
            if self.score_change is not None:
                figures[f"reference_{self.metric}"] = self.score - self.score_change
        return getattr(self, column, (figures | self.further).get(column))


class Accuracy(Scores, Outcome):
    """`judged_by` names the metrics that the row must keep, and `scored` the inputs."""

    judged_by: Sequence[str] = ()
    reference_top1: float | None = None
    lacks_task: bool = False
    is_broken: bool = False
    warning: str | None = None
    labels: list[int] | None = None
    predictions: list[list[int]] | None = None
    scored: list[str] = []
    examples: list[Example] = []
