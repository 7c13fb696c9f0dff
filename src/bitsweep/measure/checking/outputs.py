"""The check of a library's outputs alone, for where its kernels cannot be watched."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import onnx

from bitsweep.graph.external import is_large_in_floats
from bitsweep.graph.node_runner import run_by_nodes
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.graph.rewrites.dither import dithered, roundings
from bitsweep.graph.rewrites.exact_norms import with_exact_norms
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import FLOAT_TOLERANCE, mismatch, relative_error

Batches = list[list[np.ndarray]]
"""By batch, and then by input or output."""

_NUDGE = 2**-12
"""A thousand times float32's own error, so it tips far more roundings than a right library does."""
_FREQUENCIES = (12345, 23456, 34567)
_NUDGED_RATIO = 2
_FAINTEST = 1e-6


class WrongLibraryError(BitsweepError):
    @staticmethod
    def because(cause: str) -> WrongLibraryError:
        return WrongLibraryError(
            f"The compiled model is wrong: {cause} Try a lower pass list, and report the model."
        )


def require_same_form(
    names: Sequence[str], got: Sequence[np.ndarray], want: Sequence[np.ndarray]
) -> None:
    if len(got) != len(want):
        raise WrongLibraryError.because(f"it has {len(got)} outputs, not {len(want)}.")
    for name, ours, theirs in zip(names, got, want, strict=True):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            raise WrongLibraryError.because(
                f"its output {name!r} is {ours.dtype}{list(ours.shape)}, "
                f"not {theirs.dtype}{list(theirs.shape)}."
            )


class WholeOutputs:
    """One-step differences grow with depth, so a model that rounds is allowed twice the change
    that nudging its roundings makes. `error` is the largest share of a tolerance that was used.
    """

    def __init__(self, model: onnx.ModelProto, batches: Batches, threads: int) -> None:
        self._model, self._batches, self._threads = model, batches, threads
        self.error = 0.0

    @cached_property
    def expected(self) -> Batches:
        return self._run(self._model)

    @cached_property
    def _nudged(self) -> list[Batches]:
        frequencies = _FREQUENCIES if roundings(self._model) else ()
        return [self._run(dithered(self._model, _NUDGE, frequency)) for frequency in frequencies]

    def _run(self, model: onnx.ModelProto) -> Batches:
        if is_large_in_floats(model):
            # A rewritten model is only freed with its cycles.
            gc.collect()
            return [run_by_nodes(model, batch, self._threads) for batch in self._batches]
        runner = OnnxRuntime(with_exact_norms(model), self._threads, optimize=False)
        return list(map(runner.run, self._batches))

    def check_all(self, got: Batches) -> None:
        names = [output.name for output in self._model.graph.output]
        for ours, theirs in zip(got, self.expected, strict=True):
            require_same_form(names, ours, theirs)
        for index, name in enumerate(names):
            self.check(f"its output {name!r}", [outputs[index] for outputs in got], index)

    def check(
        self,
        subject: str,
        got: list[np.ndarray],
        index: int,
        part: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        """`got` has, for each batch, what should be that `part` of the output at `index`."""
        want = [part(outputs[index]) for outputs in self.expected]
        if not (problem := next(filter(None, map(mismatch, got, want)), None)):
            floats = [i for i, array in enumerate(want) if array.dtype.kind == "f"]
            share = relative_error([got[i] for i in floats], [want[i] for i in floats])
            self.error = max(self.error, min(1, share / FLOAT_TOLERANCE))
            return
        allowed = self._allowed(index, part) if self._nudged else 0
        if not np.all((distances := _distances(got, want)) < allowed):
            raise WrongLibraryError.because(f"{subject} {problem}.")
        self.error = max(self.error, float(np.max(distances / allowed)))

    def limit(self, index: int, part: Callable[[np.ndarray], np.ndarray] = np.asarray) -> float:
        """The relative L2 error that this part of an output may have."""
        return float(self._allowed(index, part)[0])

    def _allowed(self, index: int, part: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        want, *others = (
            [part(outputs[index]) for outputs in run] for run in (self.expected, *self._nudged)
        )
        spreads = [np.zeros(2), *(_distances(other, want) for other in others)]
        return np.asarray(_NUDGED_RATIO * np.max(spreads, axis=0) + FLOAT_TOLERANCE)


def _distances(got: list[np.ndarray], want: list[np.ndarray]) -> np.ndarray:
    """The relative L2 error, and the mean of each value's own, in which small values count too."""
    if [array.shape for array in got] != [array.shape for array in want]:
        return np.full(2, np.inf)
    ours, theirs = (np.concatenate(side, axis=None) for side in (got, want))
    if theirs.dtype.kind != "f":
        # An index, such as the winning class, is right or not, never near.
        return np.full(2, np.mean(ours != theirs))
    a, b = (side[np.isfinite(theirs)].astype(np.float64) for side in (ours, theirs))
    each_own = np.sum(abs(a - b) / (abs(a) + abs(b) + _FAINTEST)) / theirs.size
    return np.array([relative_error([ours], [theirs]), each_own])
