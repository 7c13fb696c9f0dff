"""A causal language model: its perplexity on a text, and its distance from the float model."""

import math
from collections.abc import Sequence

import numpy as np

from bitsweep.data.inputs import Inputs
from bitsweep.data.sentences.settings import TokenizerOption
from bitsweep.data.tokens import ids_index
from bitsweep.results.accuracy import Accuracy
from bitsweep.results.model import ModelInfo
from bitsweep.support.errors import BitsweepError
from bitsweep.tasks.metric import Metric
from bitsweep.tasks.signal import Signal
from bitsweep.tasks.statistics import mean_interval
from bitsweep.tasks.task import LEAST_SKILL, Arrays

PERPLEXITY = Metric("perplexity", "perplexity", direction=-1)


class Language(Signal):
    name, Options = "language", TokenizerOption
    metrics = (PERPLEXITY,)

    def __init__(self, inputs: Inputs, reference: Sequence[int] = ()) -> None:
        super().__init__(inputs, reference)
        self._ids = ids_index(inputs.model)
        tokens, logits = inputs.model.inputs[self._ids], inputs.model.outputs[0]
        if len(tokens.shape) != 2 or logits.shape[:-1] != tokens.shape or "int" not in tokens.dtype:
            raise BitsweepError(
                "The task language needs token ids of [1, LENGTH] as an input, and logits "
                f"for each as the first output. The model has {tokens.dtype} {list(tokens.shape)} "
                f"and {list(logits.shape)}. State another task."
            )
        self._surprises: list[list[float]] = []
        """For each window, the row's mean and the float model's."""
        self._divergences: list[float] = []
        self._agreements: list[float] = []

    @staticmethod
    def fits(model: ModelInfo) -> bool:
        return model.text == "causal"

    def add(self, indices: Sequence[int], given: Arrays, got: Arrays, expected: Arrays) -> None:
        super().add(indices, given, got, expected)
        for tokens, *both in zip(given[self._ids], got[0], expected[0], strict=False):
            # One position's logits stay in the cache, as a window's would not.
            compared = np.array(list(map(_compared, *both, np.roll(tokens, -1))), np.float64)
            self._divergences.append(float(compared[:, 0].mean()))
            self._agreements.append(float(compared[:, 1].mean()))
            if len(tokens) > 1:
                self._surprises.append(compared[:-1, 2:].mean(axis=0).tolist())

    def score(self, result: Accuracy) -> None:
        super().score(result)
        if self._divergences and not result.is_broken:
            # Rounding can take a float row's just below zero.
            result.kl_divergence = max(float(np.mean(self._divergences)), 0)
            result.top_token_agreement = 100 * float(np.mean(self._agreements))
        if not self._surprises:
            return
        ours, floats = np.exp(np.mean(self._surprises, axis=0)).tolist()
        result.perplexity, result.reference_perplexity = ours, floats
        # Windows are independent, as the tokens of one are not.
        logs = mean_interval(np.subtract(*np.transpose(self._surprises)))
        low, high = (floats * np.expm1(logs or (0, 0))).tolist()
        PERPLEXITY.fill(result, ours, floats, (low, high) if logs else None)
        # An even guess gives the size of the vocabulary.
        vocabulary = self.inputs.model.outputs[0].shape[-1]
        if math.log(floats) <= (1 - LEAST_SKILL) * math.log(vocabulary):
            result.judged_by = (PERPLEXITY.name,)
        else:
            result.doubt = (
                f"the float model's perplexity of {floats:.0f} is no better than a guess among its "
                f"{vocabulary} tokens, so no recommendation rests on it: check the weights and "
                "the text"
            )


def _compared(got: np.ndarray, expected: np.ndarray, following: int) -> tuple[float, ...]:
    """The KL divergence, whether the top tokens agree, and each side's surprise."""
    ours, theirs = log_probabilities(got), log_probabilities(expected)
    with np.errstate(invalid="ignore"):
        terms = np.where(theirs == -np.inf, 0, np.exp(theirs) * (theirs - ours))
    agrees = ours.argmax() == theirs.argmax()
    return terms.sum(dtype=np.float64), agrees, -ours[following], -theirs[following]


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    totals = np.exp(shifted).sum(axis=-1, keepdims=True, dtype=np.float64)
    return np.asarray(shifted - np.log(totals).astype(shifted.dtype))
