"""COCO's mAP by pycocotools, an image at a time, keeping a few bytes for each detection."""

import io
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np

from bitsweep.data.annotated.annotated_set import Truth

_THRESHOLDS, _LEAST_OVERLAP, _MOST_OF_A_CLASS = 10, 0.5, 100
_BITS = 1 << np.arange(_THRESHOLDS, dtype=np.uint16)[:, None]
_RECALLS = np.linspace(0, 1, 101)
_VALUES_AT_ONCE = 2**18


class Detections(NamedTuple):
    """`corners` are in the image's pixels."""

    corners: np.ndarray
    scores: np.ndarray
    classes: np.ndarray


class _Class:
    """Each object's image; and each detection's image, score and a bit for each IoU threshold."""

    def __init__(self) -> None:
        self.objects, self.images, self.scores = array("I"), array("I"), array("f")
        self.hits, self.ignored = array("H"), array("H")


class Matches:
    """Which detections found an object. Images are numbered as they are added."""

    def __init__(self) -> None:
        self._classes: dict[int, _Class] = defaultdict(_Class)
        self.count = 0

    def add(self, truth: Truth, found: Detections) -> None:
        found = _counted(found)
        hits, ignored = _matched(truth, found)
        for kind in truth.categories[~truth.is_crowd.astype(bool)].tolist():
            self._classes[kind].objects.append(self.count)
        columns = (column.tolist() for column in (found.classes, found.scores, hits, ignored))
        for kind, score, hit, is_ignored in zip(*columns, strict=True):
            kept = self._classes[kind]
            kept.images.append(self.count)
            kept.scores.append(score)
            kept.hits.append(hit)
            kept.ignored.append(is_ignored)
        self.count += 1

    def score(self) -> float | None:
        """In percent, over the classes that have an object. None if there is no such class."""
        evaluation, precisions = _evaluation([], [], [0]), []
        for kept in self._present():
            # A class's images are handed over as one, so the limit for an image is lifted.
            evaluation.params.maxDets = evaluation._paramsEval.maxDets = [len(kept.scores)]
            evaluation.evalImgs = [
                {
                    "dtScores": np.asarray(kept.scores),
                    "dtMatches": np.asarray(kept.hits) & _BITS > 0,
                    "dtIgnore": np.asarray(kept.ignored) & _BITS > 0,
                    "gtIgnore": np.zeros(len(kept.objects)),
                }
            ]
            with redirect_stdout(io.StringIO()):
                evaluation.accumulate()
            precisions.append(evaluation.eval["precision"].mean())
        # pycocotools guards its division with an epsilon, which a perfect score would show.
        return round(100 * float(np.mean(precisions)), 10) if precisions else None

    def resampled(self, weights: np.ndarray) -> np.ndarray:
        """The same for each row of `weights`, which says how often each image was drawn.

        pycocotools would take as long for each draw as for the score. NaN where no class is left.
        """
        total, classes = np.zeros((2, len(weights)))
        for kept in self._present():
            order = np.argsort(-np.asarray(kept.scores), kind="stable")
            images, hits, ignored = (
                np.asarray(column)[order] for column in (kept.images, kept.hits, kept.ignored)
            )
            step = max(_VALUES_AT_ONCE // (len(order) + len(kept.objects)), 1)
            for draws in (slice(at, at + step) for at in range(0, len(weights), step)):
                objects = weights[draws][:, np.asarray(kept.objects)].sum(axis=1)
                total[draws] += _precision(weights[draws][:, images], hits, ignored, objects)
                classes[draws] += objects > 0
        return 100 * total / np.where(classes, classes, np.nan)

    def _present(self) -> Iterator[_Class]:
        return (kept for _, kept in sorted(self._classes.items()) if kept.objects)


def _counted(found: Detections) -> Detections:
    """The best of each class, as many as COCO counts, and in the order of their scores."""
    order = np.lexsort((-found.scores, found.classes))
    classes = found.classes[order]
    ranks = np.arange(len(order)) - np.searchsorted(classes, classes)
    return Detections(*(column[order[ranks < _MOST_OF_A_CLASS]] for column in found))


def _matched(truth: Truth, found: Detections) -> tuple[np.ndarray, np.ndarray]:
    """For each detection, the thresholds at which it is a hit, and those at which it is ignored.

    pycocotools loops in Python, so it sees only the few that overlap an object of their class.
    """
    hits, ignored = np.zeros((2, len(found.scores)), np.uint16)
    is_close = overlaps(found.corners, truth.corners, truth.is_crowd) >= _LEAST_OVERLAP
    rows = np.flatnonzero((is_close & (found.classes[:, None] == truth.categories)).any(axis=1))
    if not len(rows):
        return hits, ignored
    objects = _records(truth.corners, truth.categories, "iscrowd", truth.is_crowd)
    guesses = _records(found.corners[rows], found.classes[rows], "score", found.scores[rows])
    for matched in _evaluation(objects, guesses, np.unique(found.classes[rows]).tolist()).evalImgs:
        matched_rows = rows[np.array(matched["dtIds"]) - 1]
        hits[matched_rows] = ((matched["dtMatches"] > 0) * _BITS).sum(axis=0)
        ignored[matched_rows] = (matched["dtIgnore"] * _BITS).sum(axis=0)
    return hits, ignored


def overlaps(
    corners: np.ndarray, others: np.ndarray, is_crowd: np.ndarray | None = None
) -> np.ndarray:
    """The IoU of each pair. With one of the others that is a crowd, the share that lies in it."""
    from pycocotools import mask

    crowds = [0] * len(others) if is_crowd is None else is_crowd.astype(int).tolist()
    pairs = mask.iou(_sized(corners), _sized(others), crowds)
    return np.reshape(pairs, (len(corners), len(others)))


def _precision(
    weights: np.ndarray, hits: np.ndarray, ignored: np.ndarray, objects: np.ndarray
) -> np.ndarray:
    """Of one class in each draw, from its detections in order. Only a hit raises the recall."""
    ranks = weights.cumsum(axis=1, dtype=np.int32)
    notable = np.flatnonzero(hits | ignored)
    weights, ranks, total = weights[:, notable], ranks[:, notable], np.zeros(len(weights))
    for is_hit, is_ignored in zip(
        hits[notable] & _BITS > 0, ignored[notable] & _BITS > 0, strict=True
    ):
        found = (weights * (is_hit & ~is_ignored)).cumsum(axis=1, dtype=np.int32)
        counted = ranks - (weights * is_ignored).cumsum(axis=1, dtype=np.int32)
        precision = found / np.maximum(counted, 1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        reached = np.searchsorted(_RECALLS, found / np.maximum(objects, 1)[:, None], side="right")
        total += (envelope * np.diff(reached, axis=1, prepend=0)).sum(axis=1)
    return total / (_THRESHOLDS * len(_RECALLS))


def _sized(corners: np.ndarray) -> np.ndarray:
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).astype(np.float64)


def _records(
    corners: np.ndarray, classes: np.ndarray, key: str, values: np.ndarray
) -> list[dict[str, Any]]:
    rows = zip(_sized(corners).tolist(), classes.tolist(), values.tolist(), strict=True)
    return [
        {"id": id, "image_id": 0, "category_id": kind, "bbox": box, "area": 1, key: value}
        for id, (box, kind, value) in enumerate(rows, 1)
    ]


def _evaluation(
    objects: list[dict[str, Any]], guesses: list[dict[str, Any]], classes: Sequence[int]
) -> Any:
    """Of one image, for objects of every size and 100 detections a class, as COCO's first score."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with redirect_stdout(io.StringIO()):
        sets = COCO(), COCO()
        for coco, records in zip(sets, (objects, guesses), strict=True):
            coco.dataset = {"images": [{"id": 0}], "categories": [], "annotations": records}
            coco.createIndex()
        evaluation = COCOeval(*sets, "bbox")
        settings = evaluation.params
        settings.catIds, settings.areaRng = classes, settings.areaRng[:1]
        settings.maxDets = settings.maxDets[-1:]
        evaluation.evaluate()
    return evaluation
