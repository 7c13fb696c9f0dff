"""Seeded inputs for models that no data set fits."""

from collections.abc import Sequence

import numpy as np

from bitsweep.results.model import TensorInfo


def random_sample(inputs: Sequence[TensorInfo], seed: int) -> list[np.ndarray]:
    """Indices span their table. Other integers are 0 or 1, as in a mask, and floats are normal."""
    rng = np.random.default_rng(seed)
    arrays = []
    for tensor in inputs:
        is_real = np.issubdtype(tensor.dtype, np.floating) and not tensor.span
        shape = tensor.shape
        values = rng.standard_normal(shape) if is_real else rng.integers(0, _span(tensor), shape)
        arrays.append(np.asarray(values, tensor.dtype))
    return arrays


def _span(tensor: TensorInfo) -> int:
    kind = np.dtype(tensor.dtype)
    if not tensor.span or kind.kind == "b":
        return min(tensor.span or 2, 2)
    most = 2 ** (np.finfo(kind).nmant + 1) if kind.kind == "f" else int(np.iinfo(kind).max) + 1
    return min(tensor.span, most)


def stack(samples: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
    """Join samples into a batch. An input without a batch axis takes the first sample's value."""
    return [
        np.concatenate(arrays) if arrays[0].shape[:1] == (1,) else arrays[0]
        for arrays in zip(*samples, strict=True)
    ]
