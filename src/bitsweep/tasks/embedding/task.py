"""A model that gives a vector for each image or text: how many nearest neighbours a row keeps."""

import math
from collections.abc import Sequence

import numpy as np

from bitsweep.data.inputs import Inputs
from bitsweep.results.accuracy import Accuracy
from bitsweep.results.model import ModelInfo
from bitsweep.results.predictions import Prediction
from bitsweep.tasks.embedding.pooling import EmbeddingOptions, embedding_output, pooled
from bitsweep.tasks.embedding.recall import NEIGHBOURS, RECALL, recalls
from bitsweep.tasks.signal import Signal
from bitsweep.tasks.task import Arrays, one_input

_FEWEST_TO_JUDGE = 30
"""Among fewer inputs, any vectors would find many of the same neighbours."""
_MOST_INPUTS, _MOST_VALUES = 10_000, 2**24


class Embedding(Signal):
    """It keeps each input's two vectors, of evenly spaced inputs if there are many."""

    name, Options = "embedding", EmbeddingOptions
    metrics = (RECALL,)
    decodes = True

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

    def predict(
        self, outputs: Arrays, size: tuple[int, int] | None, real_tokens: np.ndarray | None = None
    ) -> Prediction:
        return Prediction(vector=self.vector(outputs, real_tokens).tolist())

    def vector(self, outputs: Arrays, real_tokens: np.ndarray | None) -> np.ndarray:
        """From one input's outputs, each with a batch axis of 1."""
        vector = pooled(outputs[self.output].astype(np.float32), self._pooling, real_tokens)
        length = np.linalg.norm(vector) if self._normalize else 1
        return vector / length if 0 < length < np.inf else vector

    def score(self, result: Accuracy) -> None:
        super().score(result)
        notes, count = [], len(self._vectors)
        if self._stride > 1:
            notes.append(f"its neighbours are sought among {count:,} of the inputs")
        if count > NEIGHBOURS + 1:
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
