"""The top-1 accuracy that a quantized model can be expected to lose, told without labels."""

import numpy as np

_RIVALS = 10
_NEIGHBOURHOODS = 6
_FARTHEST = 50
_SAFETY = 1.5
"""A few calibration images misjudge the drop, and tend to be easier than those that follow."""


def as_logits(scores: np.ndarray) -> np.ndarray:
    """[input][class], from a model that may end in a softmax."""
    scores = scores.astype(np.float64)
    are_probabilities = scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=1e-3)
    return np.log(np.maximum(scores, 1e-30)) if are_probabilities else scores


def expected_drop(reference: np.ndarray, logits: np.ndarray) -> float:
    """In points, with a margin of safety.

    The float model's probabilities stand in for labels: a changed answer costs the difference
    between the two classes'. Few answers change, so each input's errors are also tried on the
    leading classes of inputs that are about as sure, and the larger of the two estimates counts.
    """
    if not np.isfinite(logits).all():
        return 100.0
    chances = np.exp(reference - reference.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    answered = np.take_along_axis(chances, logits.argmax(axis=1)[:, None], axis=1)
    direct = chances.max(axis=1).mean() - answered.mean()

    leaders = np.argsort(-reference, axis=1)[:, :_RIVALS]
    best, errors, chances = (
        np.take_along_axis(each, leaders, axis=1)
        for each in (reference, logits - reference, chances)
    )
    # A sure answer can bear, and often has, errors that would overturn a doubtful one.
    order = np.argsort(best[:, 0] - best[:, 1])
    reach = min(len(order) // _NEIGHBOURHOODS, _FARTHEST)
    positions = np.arange(len(order))[:, None] + np.arange(-reach, reach + 1)
    lenders = order[np.clip(positions, 0, len(order) - 1)]
    answers = (best[order, None] + errors[lenders]).argmax(axis=2)
    crossed = chances[:, 0].mean() - np.take_along_axis(chances[order], answers, axis=1).mean()
    return float(min(100 * _SAFETY * max(direct, crossed, 0), 100))
