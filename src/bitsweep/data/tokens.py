"""A text's tokens, as the arrays that a model takes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitsweep.results.model import TensorInfo

_MASK, _TYPES = re.compile("mask", re.IGNORECASE), re.compile("type|segment", re.IGNORECASE)


class Sentence(NamedTuple):
    """One text or a pair. `ids` are not padded, and `types` tell the first text from the second."""

    name: str
    texts: tuple[str, ...]
    ids: tuple[int, ...]
    types: tuple[int, ...] = ()


def is_mask(tensor: TensorInfo) -> bool:
    return bool(_MASK.search(tensor.name))


def is_ids(tensor: TensorInfo) -> bool:
    return not is_mask(tensor) and not _TYPES.search(tensor.name)


def token_arrays(
    tensors: Sequence[TensorInfo],
    ids: Sequence[int],
    types: Sequence[int] = (),
    pad_id: int = 0,
    length: int | None = None,
) -> list[np.ndarray]:
    """Cut or padded to the `length`, or the inputs' own. An input's name tells which it is."""
    arrays = []
    for tensor in tensors:
        values = ids if is_ids(tensor) else [1] * len(ids) if is_mask(tensor) else types
        shape = (1, length) if length else tensor.shape
        array = np.full(shape, pad_id if is_ids(tensor) else 0, tensor.dtype)
        array[0, : len(values)] = values[: shape[1]]
        arrays.append(array)
    return arrays
