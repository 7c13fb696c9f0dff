"""The mAP that a quantized detector can be expected to lose, told without labels.

On a few dozen images, the change in the true mAP is mostly chance. So objects are drawn from the
float model's boxes many times over: each exists as often as its score says, a little displaced.
"""

from collections.abc import Sequence

import numpy as np

from bitsweep.data.annotated.annotated_set import Truth
from bitsweep.tasks.detection.average_precision import Detections, Matches

_MOST_BOXES, _LEAST_SCORE = 100, 0.05
_DRAWN_IMAGES = 600
_DISPLACEMENT = 0.06
"""Of a box's side, for each edge. A detector's right boxes overlap their objects by about 0.85."""
_CLASS_SPACING = 1e5


def as_table(found: Detections) -> np.ndarray:
    """A row for each of the best boxes: corners, then score. The rest of the rows are zero.

    Each class is moved to a place of its own, so that one ranking holds all of them.
    """
    rows = np.column_stack([found.corners + _CLASS_SPACING * found.classes[:, None], found.scores])
    rows = rows[found.scores >= _LEAST_SCORE][:_MOST_BOXES]
    return np.pad(rows, ((0, _MOST_BOXES - len(rows)), (0, 0)))


class DrawnMatches(Matches):
    """Each image is added once for each of its `draws` of objects."""

    def __init__(self, images: int) -> None:
        super().__init__()
        self.draws = 2 * max(_DRAWN_IMAGES // (2 * max(images, 1)), 1)

    def resampled(self, weights: np.ndarray) -> np.ndarray:
        return super().resampled(np.repeat(weights, self.draws, axis=1))


def add_image(
    tallies: tuple[DrawnMatches, DrawnMatches], tables: Sequence[np.ndarray], seed: int
) -> None:
    """The quantized model's come first, and then the float model's."""
    rng, both = np.random.default_rng(seed), list(map(_detections, tables))
    floats, pairs = both[1], tallies[0].draws // 2
    sides = np.tile(floats.corners[:, 2:] - floats.corners[:, :2], 2)
    # Even chances and opposite displacements take much of the luck out of the draws.
    for chances in (np.arange(pairs)[:, None] / pairs + rng.random(len(sides))) % 1:
        shift, exists = rng.normal(0, _DISPLACEMENT, sides.shape), chances < floats.scores
        for moved in (floats.corners + shift * sides, floats.corners - shift * sides):
            truth = Truth(moved[exists], floats.classes[exists], np.zeros(exists.sum(), bool))
            for matches, found in zip(tallies, both, strict=True):
                matches.add(truth, found)


def expected_map_drop(reference: np.ndarray, tables: np.ndarray) -> float:
    """In points, from a table for each image: the float model's, and the quantized one's."""
    tallies = DrawnMatches(len(reference)), DrawnMatches(len(reference))
    for index, both in enumerate(zip(tables, reference, strict=True)):
        add_image(tallies, both, index)
    after, before = (matches.score() or 0 for matches in tallies)
    return max(before - after, 0)


def _detections(table: np.ndarray) -> Detections:
    rows = table[table[:, 4] > 0]
    return Detections(rows[:, :4], rows[:, 4], np.zeros(len(rows), int))
