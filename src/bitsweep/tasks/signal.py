"""Any model: how far its outputs are from the float model's, as signals or as decisions."""

from collections.abc import Sequence
from math import prod
from typing import ClassVar

import numpy as np

from bitsweep.data.inputs import Inputs
from bitsweep.data.sentences.settings import TextOptions
from bitsweep.results.accuracy import Accuracy, Scores
from bitsweep.results.summary import SummaryRow
from bitsweep.support.settings import Settings
from bitsweep.tasks.decisions import Decisions, Labels
from bitsweep.tasks.metric import HitRate, Metric
from bitsweep.tasks.padding import real_positions, without_padding
from bitsweep.tasks.settings import Limits
from bitsweep.tasks.statistics import interval, packed, percent
from bitsweep.tasks.task import Arrays, Task

_LEAST_RATIO = 1e-10
"""For noise without a signal, since JSON has no infinity."""
_FAINT, _SIGMOID_ERROR = 1e-5, 3e-7
"""ONNX Runtime's sigmoid can be this far off, which swamps probabilities that are so faint."""
_NOISE_DECIBELS = 1.0
_CACHED_VALUES = 2**16


class _Agreement(HitRate):
    def reference(self, scores: Scores) -> float:
        return 100

    def limit_text(self, limits: Limits) -> str:
        share = f"{100 * limits.accuracy_limit:g}%"
        return f"gives {share} of the float model's answers (there is no top-1 to judge by)"

    def score_text(self, scores: Scores) -> str:
        return f"{self.of(scores):.1f}% of the float model's answers on {scores.images} inputs"

    def collapse(self, scores: Scores) -> str | None:
        text = f"only {self.of(scores):.1f}% of the answers are the float model's"
        return super().collapse(scores) and text


class _Unchanged(Metric):
    def limit_text(self, limits: Limits) -> str:
        return f"changes no decision in {100 * limits.accuracy_limit:g}% of the inputs"

    def score_text(self, scores: Scores) -> str:
        changed = round((scores.images or 0) * (1 - self.of(scores) / 100))
        return f"a changed decision in {changed} of {scores.images} inputs"

    def collapse(self, scores: Scores) -> None:
        """One frame of hundreds is enough to change an input."""
        return


class _SignalToNoise(Metric):
    def is_kept(self, scores: Scores, limits: Limits) -> bool:
        return self.of(scores) >= limits.least_snr_db

    def limit_text(self, limits: Limits) -> str:
        return f"has a {self.title} of {limits.least_snr_db:g} dB or more"

    def score_text(self, scores: Scores) -> str:
        return f"a {self.title} of {self.of(scores):.1f} dB"

    def collapse(self, scores: Scores) -> None:
        return None

    def regression(self, old: SummaryRow, new: SummaryRow) -> str | None:
        before, after = self.of(old), self.of(new)
        # A float row's noise is only that of rounding, which any change of order moves.
        if old.precision == "fp32" or after >= before - _NOISE_DECIBELS:
            return None
        return f"the {self.title} fell from {before:.1f} to {after:.1f} dB"


AGREEMENT = _Agreement("agreement", "agreement with the float model", "%", hits="agreement_hits")
UNCHANGED = _Unchanged("unchanged_inputs", "unchanged inputs", "%")
SNR = _SignalToNoise("snr_db", "signal-to-noise ratio", "dB")


class Signal(Task):
    """Each score is the worst used output's, without padding. An output without noise has no
    signal-to-noise ratio.
    """

    name = "signal"
    Options: ClassVar[type[Settings]] = TextOptions
    metrics: ClassVar[tuple[Metric, ...]] = (AGREEMENT, UNCHANGED, SNR)

    def __init__(self, inputs: Inputs, reference: Sequence[int] = ()) -> None:
        super().__init__(inputs, reference)
        used = {index: inputs.model.outputs[index] for index in self.used_outputs(inputs.model)}
        self._signals = {i: _Signal(y.name) for i, y in used.items() if not y.holds_labels}
        self._decided = {i: Labels(prod(y.shape) == 1) for i, y in used.items() if y.holds_labels}
        self._decisions: dict[int, Decisions] = {}
        self._count = self._other_shapes = 0

    @property
    def looks_for_decisions(self) -> bool:
        """A model with a task has said what its outputs mean."""
        return self.inputs.model.task is None

    def add(self, indices: Sequence[int], given: Arrays, got: Arrays, expected: Arrays) -> None:
        model, real = self.inputs.model, real_positions(self.inputs, indices, given)
        self._other_shapes += [array.shape for array in got] != [array.shape for array in expected]
        for row in range(len(indices)):
            ours, floats = (without_padding(model, side, row, real) for side in (got, expected))
            if not self._count and self.looks_for_decisions:
                found = {
                    i: Decisions.find(model, model.outputs[i], floats[i]) for i in self._signals
                }
                self._decisions = {index: made for index, made in found.items() if made}
            for tallies in (self._signals, self._decided, self._decisions):
                for index, tally in tallies.items():
                    tally.add(ours[index], floats[index])
            self._count += 1

    def score(self, result: Accuracy) -> None:
        signals = list(self._signals.values())
        if not all(np.isfinite(signal.noise) for signal in signals):
            result.is_broken = True
        elif ratios := [s.signal / s.noise for s in signals if s.noise and not s.is_faint]:
            result.snr_db = float(10 * np.log10(max(min(ratios), _LEAST_RATIO)))
        judged = self._score_decisions(result)
        if signals:
            if UNCHANGED not in judged:
                result.metric, result.score = SNR.name, result.snr_db
            judged.append(SNR)
        result.judged_by = tuple(metric.name for metric in judged)
        warnings = [
            f"output {signal.name!r} stays too near zero to be in the SNR"
            for signal in signals
            if signal.noise and signal.is_faint
        ]
        if self._other_shapes:
            warnings.append(
                f"{self._other_shapes} batches gave an output of another shape than the float "
                "model, which counts as wholly wrong"
            )
        result.warning = "; ".join(warnings) or None

    def _score_decisions(self, result: Accuracy) -> list[Metric]:
        """Says which metrics judge them."""
        found, judged = list(self._decisions.values()), list[Metric]()
        result.counts_decisions = sum(made.are_telling for made in found) == len(self._signals)
        # Where the float model always decides the same, one change would be all that counts.
        varied = [decisions for decisions in found if decisions.labels.varies]
        if labels := [*self._decided.values(), *(decisions.labels for decisions in varied)]:
            result.agreement = min(output.agreement() for output in labels)
        if len(labels) == 1 and len(labels[0].hits) == self._count:
            result.agreement_hits = packed(np.array(labels[0].hits))
        if self._decided or any(decisions.is_map for decisions in varied):
            judged.append(AGREEMENT)
        if by_input := [decisions.unchanged for decisions in found if not decisions.is_map]:
            unchanged = np.all(by_input, axis=0)
            low, high = interval(unchanged)
            UNCHANGED.fill(result, percent(unchanged), 100, (low - 100, high - 100))
            judged.append(UNCHANGED)
        elif not self._signals and result.agreement_hits:
            hits = np.array(labels[0].hits)
            AGREEMENT.fill_hits(result, hits, np.ones_like(hits))
        elif not self._signals and result.agreement is not None:
            AGREEMENT.fill(result, result.agreement, 100, None)
        return judged


class _Signal:
    def __init__(self, name: str) -> None:
        self.name, self.signal, self.noise, self.is_faint = name, 0.0, 0.0, True

    def add(self, got: np.ndarray, want: np.ndarray) -> None:
        if got.shape != want.shape:
            signal, other = (x[np.isfinite(x)].astype(np.float64) for x in (want, got))
            return self._count(signal, max(signal, other, key=np.linalg.norm))
        got, want = got.ravel(), want.ravel()
        for start in range(0, len(want), _CACHED_VALUES):
            ours, theirs = (x[start : start + _CACHED_VALUES] for x in (got, want))
            if not (finite := np.isfinite(theirs)).all():
                ours, theirs = ours[finite], theirs[finite]
            self._count(signal := theirs.astype(np.float64), ours - signal)
        return None

    def _count(self, signal: np.ndarray, noise: np.ndarray) -> None:
        # BLAS would leave its threads spinning beside the model's.
        self.signal += float(np.einsum("i,i", signal, signal))
        self.noise += float(np.einsum("i,i", noise, noise))
        self.is_faint = (
            self.is_faint
            and bool(np.all((signal >= 0) & (signal <= _FAINT)))
            and bool(np.all(np.abs(noise) <= _SIGMOID_ERROR))
        )
