"""Mean intersection over union, tallied image by image."""

from array import array

import numpy as np

from bitsweep.tasks.segmentation.segmenter import NO_CLASS


class Overlaps:
    """For each class of each image, the pixels that both masks give it, and that either does."""

    def __init__(self) -> None:
        self._rows, self._count = array("I"), 0

    def add(self, truth: np.ndarray, found: np.ndarray) -> None:
        counted = (truth != NO_CLASS) & (found != NO_CLASS)
        truth, found = truth[counted], found[counted]
        length = int(max(truth.max(initial=0), found.max(initial=0))) + 1
        shared, *sides = (
            np.bincount(v, minlength=length) for v in (truth[truth == found], truth, found)
        )
        either = sum(sides, -shared)
        for kind in np.flatnonzero(either).tolist():
            self._rows.extend((self._count, kind, shared[kind], either[kind]))
        self._count += 1

    def score(self) -> float | None:
        """In percent, over the classes that either mask has anywhere."""
        return float(self.resampled(np.ones((1, self._count)))[0]) if self._rows else None

    def resampled(self, weights: np.ndarray) -> np.ndarray:
        """The same for each row of `weights`, which says how often each image was drawn."""
        images, classes, *counts = np.asarray(self._rows).reshape(-1, 4).T
        scores = np.full(len(weights), np.nan)
        for draw, times in enumerate(weights):
            shared, either = (
                np.bincount(classes, pixels * times[images].astype(float)) for pixels in counts
            )
            if either.any():
                scores[draw] = 100 * np.mean(shared[either > 0] / either[either > 0])
        return scores
