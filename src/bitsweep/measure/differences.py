"""How far a row's outputs are from the float model's: as signals, or as labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from bitsweep.measure.scores import packed
from bitsweep.models.info import TensorInfo

_LEAST_RATIO = 1e-10
"""For noise without a signal, since JSON has no infinity."""
_FAINT, _SIGMOID_ERROR = 1e-5, 3e-7
"""ONNX Runtime's sigmoid can be this far off, which swamps probabilities that are so faint."""


class Differences:
    """Keeps a few sums for each output, and none of its values."""

    def __init__(self, outputs: Sequence[TensorInfo]) -> None:
        self._outputs = [
            _Labels(prod(each.shape) == 1) if each.holds_labels else _Signal(each.name)
            for each in outputs
        ]
        self._other_shapes = 0

    def add(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        """For each output, the row's values and the float model's."""
        self._other_shapes += any(got.shape != want.shape for got, want in pairs)
        for output, pair in zip(self._outputs, pairs, strict=True):
            output.add(*pair)

    def scores(self, inputs: int) -> dict[str, Any]:
        """Each is the worst output's. An output without noise has no signal-to-noise ratio."""
        scores: dict[str, Any] = {"snr_db": None}
        signals = [each for each in self._outputs if isinstance(each, _Signal)]
        if not all(np.isfinite(each.noise) for each in signals):
            scores["is_broken"] = True
        elif ratios := [s.signal / s.noise for s in signals if s.noise and not s.is_faint]:
            scores["snr_db"] = float(10 * np.log10(max(min(ratios), _LEAST_RATIO)))
        if labels := [each for each in self._outputs if isinstance(each, _Labels)]:
            scores["agreement"] = min(each.agreement() for each in labels)
            if len(labels) == 1 and len(labels[0].hits) == inputs:
                scores["agreement_hits"] = packed(np.array(labels[0].hits))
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
        return {**scores, "warning": "; ".join(warnings)} if warnings else scores


class _Signal:
    def __init__(self, name: str) -> None:
        self.name, self.signal, self.noise, self.is_faint = name, 0.0, 0.0, True

    def add(self, got: np.ndarray, want: np.ndarray) -> None:
        finite = np.isfinite(want)
        signal = want[finite].astype(np.float64)
        if got.shape == want.shape:
            noise = got[finite] - signal
        else:
            noise = max(signal, got[np.isfinite(got)].astype(np.float64), key=np.linalg.norm)
        self.signal += float(np.vdot(signal, signal))
        self.noise += float(np.vdot(noise, noise))
        self.is_faint = (
            self.is_faint
            and bool(np.all((signal >= 0) & (signal <= _FAINT)))
            and bool(np.all(np.abs(noise) <= _SIGMOID_ERROR))
        )


class _Labels:
    def __init__(self, is_single: bool) -> None:
        self.hits: list[bool] = []
        self._is_single, self._places = is_single, 0
        self._wanted: Counter[float] = Counter()
        self._matched: Counter[float] = Counter()

    def add(self, got: np.ndarray, want: np.ndarray) -> None:
        same = got == want if got.shape == want.shape else np.zeros(want.shape, bool)
        self._places += max(got.size, want.size)
        for counter, values in ((self._wanted, want), (self._matched, want[same])):
            labels, counts = np.unique(values, return_counts=True)
            counter.update(dict(zip(labels.tolist(), counts.tolist(), strict=True)))
        if self._is_single:
            self.hits += np.ravel(same).tolist()

    def agreement(self) -> float:
        """A background that both give does not count, or an empty mask would be nearly right."""
        label, count = max(self._wanted.items(), key=lambda pair: pair[1], default=(0, 0))
        has_background = not self._is_single and 2 * count > self._places
        spared = self._matched[label] if has_background else 0
        places = self._places - spared
        return 100 * (self._matched.total() - spared) / places if places else 100.0
