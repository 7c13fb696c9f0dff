"""A model that gives a vector for each image or text: how many nearest neighbours a row keeps."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from bitsweep.data.inputs import Inputs
from bitsweep.data.sentences.settings import TextOptions
from bitsweep.results.accuracy import Accuracy, Scores
from bitsweep.results.model import ModelInfo
from bitsweep.support.errors import BitsweepError
from bitsweep.tasks.metric import Metric
from bitsweep.tasks.settings import Limits
from bitsweep.tasks.signal import Signal
from bitsweep.tasks.task import Arrays, one_input

_NEIGHBOURS = 10
_FEWEST_TO_JUDGE = 30
"""Among fewer inputs, any vectors would find many of the same neighbours."""
_MOST_INPUTS, _MOST_VALUES = 10_000, 2**24
_QUERIES_AT_ONCE = 256
_TIE = 1e-12
Pooling = Literal["mean", "cls", "max", "last", "mean_sqrt_len"]


class _Recall(Metric):
    def limit_text(self, limits: Limits) -> str:
        share = f"{100 * limits.accuracy_limit:g}%"
        return f"keeps {share} of the float model's {_NEIGHBOURS} nearest neighbours"

    def score_text(self, scores: Scores) -> str:
        return f"a {self.title} of {self.of(scores):.1f}{self.change_text(scores)}"


RECALL = _Recall(f"recall@{_NEIGHBOURS}", f"recall@{_NEIGHBOURS}", "%")


class EmbeddingOptions(TextOptions):
    """`pooling` makes one vector of an `output` that has one for each token.

    With `normalize`, the vector is scaled to a length of 1.
    """

    output: str | None = None
    pooling: Pooling | None = None
    normalize: bool = False


class Embedding(Signal):
    """It keeps each input's two vectors, of evenly spaced inputs if there are many."""

    name, Options = "embedding", EmbeddingOptions
    metrics = (RECALL,)

    def __init__(self, inputs: Inputs, reference: Sequence[int] = ()) -> None:
        super().__init__(inputs, reference)
        options, model = EmbeddingOptions.of(inputs.model.task), inputs.model
        self.output, self._normalize = embedding_output(model), options.normalize
        shape = model.outputs[self.output].shape
        self._pooling = (options.pooling or "mean") if len(shape) == 3 else None
        length = shape[-1] if self._pooling else math.prod(shape)
        most = max(min(_MOST_INPUTS, _MOST_VALUES // length), 1)
        self._stride = max(math.ceil(len(inputs) / most), 1)
        self._vectors: list[list[np.ndarray]] = []

    @staticmethod
    def fits(model: ModelInfo) -> bool:
        return False

    @staticmethod
    def used_outputs(model: ModelInfo) -> Sequence[int]:
        return [embedding_output(model)]

    def add(self, indices: Sequence[int], given: Arrays, got: Arrays, expected: Arrays) -> None:
        super().add(indices, given, got, expected)
        masks = self.inputs.real_tokens(indices, given)
        for row, index in enumerate(indices):
            if index % self._stride:
                continue
            both = (one_input(self.inputs.model.outputs, side, row) for side in (got, expected))
            mask = None if masks is None else masks[row]
            self._vectors.append([self.vector(outputs, mask) for outputs in both])

    def vector(self, outputs: Arrays, real_tokens: np.ndarray | None) -> np.ndarray:
        """From one input's outputs, each with a batch axis of 1."""
        vector = _pooled(outputs[self.output].astype(np.float32), self._pooling, real_tokens)
        length = np.linalg.norm(vector) if self._normalize else 1
        return vector / length if 0 < length < np.inf else vector

    def score(self, result: Accuracy) -> None:
        super().score(result)
        notes, count = [], len(self._vectors)
        if self._stride > 1:
            notes.append(f"its neighbours are sought among {count:,} of the inputs")
        if count > _NEIGHBOURS + 1:
            found = recalls(*np.stack(self._vectors, axis=1))
            RECALL.fill_mean(result, found, np.full(count, 100.0))
        if count >= _FEWEST_TO_JUDGE:
            result.judged_by = (RECALL.name,)
        else:
            result.doubt = (
                f"{count} inputs are too few for {RECALL.name}, so no recommendation rests on it: "
                f"score {_FEWEST_TO_JUDGE} or more"
            )
        result.notes = (*result.notes, *notes)


def recalls(ours: np.ndarray, floats: np.ndarray) -> np.ndarray:
    """For each input, the percentage of its nearest others that are as near in the float model.

    Nearness is the cosine. As in ANN-Benchmarks, any of several equally near ones counts.
    """
    is_usable = np.isfinite(ours).all(axis=1) & ours.any(axis=1)
    sides, found = [_unit(ours), _unit(floats)], []
    for start in range(0, len(ours), _QUERIES_AT_ONCE):
        near, truly_near = (each[start : start + _QUERIES_AT_ONCE] @ each.T for each in sides)
        for each in (near, truly_near):
            np.fill_diagonal(each[:, start:], -np.inf)
        chosen = np.argpartition(near, -_NEIGHBOURS)[:, -_NEIGHBOURS:]
        farthest = np.partition(truly_near, -_NEIGHBOURS)[:, -_NEIGHBOURS, None]
        found.append((np.take_along_axis(truly_near, chosen, 1) >= farthest - _TIE).mean(axis=1))
    return np.where(is_usable, 100 * np.concatenate(found), 0)


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = np.nan_to_num(vectors.astype(np.float64), posinf=0, neginf=0)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.where(lengths, lengths, 1))


def embedding_output(model: ModelInfo) -> int:
    """Unless it is named: a vector, or with `pooling` or no such output, one for each token."""
    options = EmbeddingOptions.of(model.task)
    names = [each.name for each in model.outputs]
    shapes = ", ".join(f"{each.name} {list(each.shape)}" for each in model.outputs)
    if options.output:
        if options.output not in names:
            raise BitsweepError(f"task.output: the model has no {options.output!r}, only {shapes}.")
        return names.index(options.output)
    vectors = [index for index, each in enumerate(model.outputs) if each.scores]
    by_token = [index for index, each in enumerate(model.outputs) if len(each.shape) == 3]
    if len(fitting := by_token if options.pooling else vectors or by_token) != 1:
        raise BitsweepError(
            f"It is not clear which output is the embedding: {shapes}. Set task.output."
        )
    return fitting[0]


def _pooled(output: np.ndarray, pooling: Pooling | None, mask: np.ndarray | None) -> np.ndarray:
    if not pooling:
        return output.ravel()
    tokens = output[0]
    if mask is not None and mask.shape == tokens.shape[:1] and mask.any():
        tokens = tokens[mask]
    if pooling in ("cls", "last"):
        return np.array(tokens[0 if pooling == "cls" else -1])
    if pooling == "mean_sqrt_len":
        return np.asarray(tokens.sum(axis=0) / math.sqrt(len(tokens)))
    return np.asarray(tokens.mean(axis=0) if pooling == "mean" else tokens.max(axis=0))
