"""Keeps neighbouring 8-bit weights small enough for the saturating sums of x86 without VNNI."""

import numpy as np

LARGEST_PAIR = 128
_SCALES_TRIED = 6


def _pairs(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    even = np.pad(matrix, ((0, 0), (0, 0), (0, matrix.shape[2] % 2)))
    return np.ascontiguousarray(even[..., 0::2]), np.ascontiguousarray(even[..., 1::2])


def scale_for_pairs(matrix: np.ndarray, finest: np.ndarray, per_channel: bool) -> np.ndarray:
    """A coarser scale cuts fewer pairs down, but rounds all the rest worse."""
    axes = (1, 2) if per_channel else (0, 1, 2)
    first, second = _pairs(matrix)
    finest = finest[: len(matrix) if per_channel else 1, :1, :1]
    safe = np.maximum(abs(first + second).max(axes, keepdims=True) / LARGEST_PAIR, finest)
    scales = np.linspace(finest, safe, _SCALES_TRIED, dtype=np.float32)

    def error(scale: np.ndarray) -> np.ndarray:
        a, b = _within_limit(first / scale, second / scale)
        return (np.square(a * scale - first) + np.square(b * scale - second)).sum(
            axes, keepdims=True
        )

    best = np.argmin([error(scale) for scale in scales], axis=0)
    return np.take_along_axis(scales, best[None], axis=0)[0]


def round_pairs(values: np.ndarray) -> np.ndarray:
    """Inputs 2i and 2i + 1 never sum past 128 in size.

    x86 without VNNI adds two such products into a saturating int16, and is then exact.
    """
    joined = np.stack(_within_limit(*_pairs(values)), axis=-1)
    return joined.reshape(*values.shape[:2], -1)[..., : values.shape[2]]


def _within_limit(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first, second = (
        np.clip(values, 1 - LARGEST_PAIR, LARGEST_PAIR - 1) for values in (first, second)
    )
    total = first + second
    excess = total - np.clip(total, -LARGEST_PAIR, LARGEST_PAIR)
    rounded = np.rint(first - excess / 2)
    return rounded, np.clip(np.rint(second), -LARGEST_PAIR - rounded, LARGEST_PAIR - rounded)
