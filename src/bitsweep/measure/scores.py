"""From answers to percentages, each with its 95% confidence interval."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

NO_ANSWER = -1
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


def class_scores(
    best: np.ndarray, reference: np.ndarray, labels: np.ndarray | None
) -> dict[str, Any]:
    """`best` holds each input's highest classes, and `reference` the float model's highest."""
    agrees = (best[:, 0] == reference) & (reference != NO_ANSWER)
    scores: dict[str, Any] = {"agreement": percent(agrees), "top1": None, "top5": None}
    scores["hits"] = packed(agrees if labels is None else best[:, 0] == labels)
    scores["agreement_hits"] = packed(agrees)
    if labels is not None:
        hits, reference_hits = best[:, 0] == labels, reference == labels
        scores |= {"top1": percent(hits), "reference_top1": percent(reference_hits)}
        scores["top1_change"] = scores["top1"] - scores["reference_top1"]
        scores["top1_low"], scores["top1_high"] = interval(hits)
        scores["top1_change_low"], scores["top1_change_high"] = paired_interval(
            hits, reference_hits
        )
        if best.shape[1] > 1:
            scores["top5"] = percent((best == labels[:, None]).any(axis=1))
        scores["labels"] = labels.tolist()
    return {**scores, "predictions": best.tolist()}


def surprise(logits: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """The negative log-likelihood of every token after each row's first."""
    shifted = logits[:, :-1] - logits[:, :-1].max(axis=-1, keepdims=True)
    chosen = np.take_along_axis(shifted, tokens[:, 1:, None], axis=-1)[..., 0]
    return np.ravel(np.log(np.exp(shifted).sum(axis=-1, dtype=np.float64)) - chosen)
