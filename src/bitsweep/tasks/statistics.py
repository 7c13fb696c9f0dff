"""From answers to percentages, each with its 95% confidence interval."""

import math

import numpy as np

_Z = 1.959964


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
        (int(each.sum()) + 1) / count for each in (hits & ~reference, reference & ~hits)
    )
    half = _Z * math.sqrt((gained + lost - (gained - lost) ** 2) / count)
    return 100 * max(gained - lost - half, -1), 100 * min(gained - lost + half, 1)
