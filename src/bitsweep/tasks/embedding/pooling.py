"""The task `embedding`'s keys, and from a model's outputs to one vector."""

import math
from typing import Literal

import numpy as np

from bitsweep.data.sentences.settings import TextOptions
from bitsweep.results.model import ModelInfo
from bitsweep.support.errors import BitsweepError

Pooling = Literal["mean", "cls", "max", "last", "mean_sqrt_len"]


class EmbeddingOptions(TextOptions):
    """`pooling` makes one vector of an `output` that has one for each token.

    With `normalize`, the vector is scaled to a length of 1.
    """

    output: str | None = None
    pooling: Pooling | None = None
    normalize: bool = False


def embedding_output(model: ModelInfo) -> int:
    """Unless it is named: a vector, or with `pooling` or no such output, one for each token."""
    options = EmbeddingOptions.of(model.task)
    names = [output.name for output in model.outputs]
    shapes = ", ".join(f"{output.name} {list(output.shape)}" for output in model.outputs)
    if options.output:
        if options.output not in names:
            raise BitsweepError(f"task.output: the model has no {options.output!r}, only {shapes}.")
        return names.index(options.output)
    vectors = [index for index, output in enumerate(model.outputs) if output.scores]
    by_token = [index for index, output in enumerate(model.outputs) if len(output.shape) == 3]
    if len(fitting := by_token if options.pooling else vectors or by_token) != 1:
        raise BitsweepError(
            f"It is not clear which output is the embedding: {shapes}. Set task.output."
        )
    return fitting[0]


def pooled(output: np.ndarray, pooling: Pooling | None, mask: np.ndarray | None) -> np.ndarray:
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
