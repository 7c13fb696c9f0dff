"""Any model: how far its outputs are from the float model's, as signals or as labels."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import ClassVar

import numpy as np

from bitsweep.data.inputs import Inputs
from bitsweep.results.accuracy import Accuracy, Scores
from bitsweep.results.model import ModelInfo
from bitsweep.results.summary import Line
from bitsweep.tasks.metric import HitRate, Metric
from bitsweep.tasks.settings import Limits
from bitsweep.tasks.statistics import packed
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


class _SignalToNoise(Metric):
    def is_kept(self, scores: Scores, limits: Limits) -> bool:
        return self.of(scores) >= limits.least_snr_db

    def limit_text(self, limits: Limits) -> str:
        return f"has a {self.title} of {limits.least_snr_db:g} dB or more"

    def score_text(self, scores: Scores) -> str:
        return f"a {self.title} of {self.of(scores):.1f} dB"

    def collapse(self, scores: Scores) -> None:
        return None

    def regression(self, old: Line, new: Line) -> str | None:
        before, after = self.of(old), self.of(new)
        # A float row's noise is only that of rounding, which any change of order moves.
        if old.precision == "fp32" or after >= before - _NOISE_DECIBELS:
            return None
        return f"the {self.title} fell from {before:.1f} to {after:.1f} dB"


AGREEMENT = _Agreement("agreement", "agreement with the float model", "%", hits="agreement_hits")
SNR = _SignalToNoise("snr_db", "signal-to-noise ratio", "dB")


class Signal(Task):
    """Each score is the worst output's. An output without noise has no signal-to-noise ratio."""

    name = "signal"
    metrics: ClassVar[tuple[Metric, ...]] = (AGREEMENT, SNR)

    def __init__(self, inputs: Inputs, reference: Sequence[int] = ()) -> None:
        super().__init__(inputs, reference)
        self._outputs = [
            _Labels(prod(each.shape) == 1) if each.holds_labels else _Signal(each.name)
            for each in inputs.model.outputs
        ]
        self._count = self._other_shapes = 0

    @staticmethod
    def fits(model: ModelInfo) -> bool:
        return True

    def add(self, indices: Sequence[int], given: Arrays, got: Arrays, expected: Arrays) -> None:
        self._count += len(indices)
        self._other_shapes += [each.shape for each in got] != [each.shape for each in expected]
        for output, *pair in zip(self._outputs, got, expected, strict=True):
            output.add(*pair)

    def score(self, result: Accuracy) -> None:
        result.judged_by = by_outputs(self.inputs.model)
        signals = [each for each in self._outputs if isinstance(each, _Signal)]
        if not all(np.isfinite(each.noise) for each in signals):
            result.is_broken = True
        elif ratios := [s.signal / s.noise for s in signals if s.noise and not s.is_faint]:
            result.snr_db = float(10 * np.log10(max(min(ratios), _LEAST_RATIO)))
        if labels := [each for each in self._outputs if isinstance(each, _Labels)]:
            result.agreement = min(each.agreement() for each in labels)
            if len(labels) == 1 and len(labels[0].hits) == self._count:
                result.agreement_hits = packed(np.array(labels[0].hits))
        if SNR.name in result.judged_by:
            result.metric, result.score = SNR.name, result.snr_db
        elif result.agreement_hits:
            hits = np.array(labels[0].hits)
            AGREEMENT.fill_hits(result, hits, np.ones_like(hits))
        elif result.agreement is not None:
            AGREEMENT.fill(result, result.agreement, 100, None)
        warnings = [
            f"output {each.name!r} stays too near zero to be in the SNR"
            for each in signals
            if each.noise and each.is_faint
        ]
        if self._other_shapes:
            warnings.append(
                f"{self._other_shapes} batches gave an output of another shape than the float "
                "model, which counts as wholly wrong"
            )
        result.warning = "; ".join(warnings) or None


def by_outputs(model: ModelInfo) -> tuple[str, ...]:
    return tuple(sorted({(AGREEMENT if each.holds_labels else SNR).name for each in model.outputs}))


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


class _Labels:
    def __init__(self, is_single: bool) -> None:
        self.hits: list[bool] = []
        self._is_single, self._positions = is_single, 0
        self._wanted: Counter[float] = Counter()
        self._matched: Counter[float] = Counter()

    def add(self, got: np.ndarray, want: np.ndarray) -> None:
        same = got == want if got.shape == want.shape else np.zeros(want.shape, bool)
        self._positions += max(got.size, want.size)
        for counter, values in ((self._wanted, want), (self._matched, want[same])):
            labels, counts = np.unique(values, return_counts=True)
            counter.update(dict(zip(labels.tolist(), counts.tolist(), strict=True)))
        if self._is_single:
            self.hits += np.ravel(same).tolist()

    def agreement(self) -> float:
        """A background that both give does not count, or an empty mask would be nearly right."""
        label, count = max(self._wanted.items(), key=lambda pair: pair[1], default=(0, 0))
        has_background = not self._is_single and 2 * count > self._positions
        spared = self._matched[label] if has_background else 0
        positions = self._positions - spared
        return 100 * (self._matched.total() - spared) / positions if positions else 100.0
