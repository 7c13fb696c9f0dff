"""From answers to percentages, each with its 95% confidence interval."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

_Z = 1.959964
_RESAMPLES = 1000


def percent(hits: np.ndarray) -> float:
    return 100 * int(hits.sum()) / len(hits)


def packed(hits: np.ndarray) -> str:
    return np.packbits(hits).tobytes().hex()


def unpacked(text: str, count: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(bytes.fromhex(text), np.uint8), count=count) > 0


def interval(hits: np.ndarray) -> tuple[float, float]:
    """Wilson's."""
    count, share = len(hits), float(hits.mean())
    middle = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    half = (
        _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2) / (1 + _Z**2 / count)
    )
    return 100 * max(middle - half, 0), 100 * min(middle + half, 1)


def paired_interval(hits: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    """For the difference on the same images, after Bonett and Price."""
    count = len(hits) + 2
    gained, lost = (
        (int(changed.sum()) + 1) / count for changed in (hits & ~reference, reference & ~hits)
    )
    half = _Z * math.sqrt((gained + lost - (gained - lost) ** 2) / count)
    return 100 * max(gained - lost - half, -1), 100 * min(gained - lost + half, 1)


def mean_interval(changes: np.ndarray) -> tuple[float, float] | None:
    """Student's, for the mean of each input's change. One input gives none."""
    from scipy.special import stdtrit

    if len(changes) < 2 or not np.isfinite(changes).all():
        return None
    half = stdtrit(len(changes) - 1, 0.975) * changes.std(ddof=1) / math.sqrt(len(changes))
    return float(changes.mean() - half), float(changes.mean() + half)


def resamples(count: int, draws: int = _RESAMPLES) -> Iterator[np.ndarray]:
    """Seeded bootstrap draws of the inputs' indices, for a score that is no mean of theirs."""
    rng = np.random.default_rng(0)
    return (rng.integers(count, size=count) for _ in range(draws))


def bootstrap_interval(changes: Sequence[float]) -> tuple[float, float]:
    """From the change on each resample, where both models were scored on the same one."""
    low, high = np.percentile(changes, [2.5, 97.5]).tolist()
    return low, high
