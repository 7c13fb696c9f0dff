"""Which of a tensor's positions stand for all of them."""

import numpy as np

_GOLDEN = (5**0.5 - 1) / 2


def spread_draw(positions: int, count: int, seed: int) -> np.ndarray:
    """Indices by the golden ratio, which fall evenly and into no step with an image's rows.

    Each seed goes on where the one before it stopped.
    """
    turns = np.arange(seed * count, (seed + 1) * count) * _GOLDEN
    return np.asarray((turns - np.floor(turns)) * positions).astype(np.intp)
