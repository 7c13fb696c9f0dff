"""The mIoU that a segmenter can be expected to have, told without masks.

The float model's probabilities stand in for masks, so that a pixel on an uncertain border costs
next to nothing when it changes its class.
"""

import numpy as np

from bitsweep.tasks.expected_drop import Leaders

_MOST_PIXELS = 2**13
"""Of each image. They are drawn anew for each, so that their chance evens out over the images."""


class ExpectedOverlaps:
    """For each image and class: the expected intersection and union, and the float's pixels."""

    def __init__(self) -> None:
        self._counts: list[np.ndarray] = []

    def add(self, leaders: Leaders, answers: np.ndarray, floats: np.ndarray, classes: int) -> None:
        right = leaders.chances[:, 0] - leaders.losses(answers)
        shared = np.bincount(answers, right, classes)
        true = np.bincount(leaders.classes.ravel(), leaders.chances.ravel(), classes)
        either = true + np.bincount(answers, minlength=classes) - shared
        self._counts.append(np.stack([shared, either, np.bincount(floats, minlength=classes)]))

    def score(self) -> float | None:
        """In percent, over the classes that the float model finds anywhere."""
        return float(self.resampled(np.ones((1, len(self._counts))))[0]) if self._counts else None

    def resampled(self, weights: np.ndarray) -> np.ndarray:
        """The same for each row of `weights`, which says how often each image was drawn."""
        shared, either, found = np.einsum("di,ikc->kdc", weights, np.stack(self._counts))
        ratios = np.divide(shared, either, out=np.zeros_like(shared), where=found > 0)
        return np.asarray(100 * ratios.sum(axis=1) / (found > 0).sum(axis=1))


def add_image(
    tallies: tuple[ExpectedOverlaps, ExpectedOverlaps],
    scores: np.ndarray,
    winners: list[np.ndarray],
    seed: int,
) -> None:
    """The float model's scores as [height, width, channels], and each tally's class for a pixel."""
    count = winners[0].size
    pixels = np.random.default_rng(seed).choice(count, min(count, _MOST_PIXELS), replace=False)
    drawn = scores[np.divmod(pixels, scores.shape[1])].astype(np.float64)
    if drawn.shape[1] == 1:
        is_chance = scores.min() >= 0 and scores.max() <= 1
        drawn = np.hstack([1 - drawn if is_chance else np.zeros_like(drawn), drawn])
    # Most of a picture lies far from any border, so a segmenter is rightly sure of it.
    leaders = Leaders.of(drawn).tempered(drawn.shape[1], most=1)
    answers = [side.ravel()[pixels] for side in winners]
    for tally, given in zip(tallies, answers, strict=True):
        tally.add(leaders, given, answers[1], drawn.shape[1])
