"""mAP an image at a time, and its resamples, against pycocotools on the whole data set."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from bitsweep.data.annotated.annotated_set import Truth
from bitsweep.tasks.detection.average_precision import Detections, Matches
from bitsweep.tasks.detection.expected_map_drop import as_table, expected_map_drop


def random_image(rng):
    """Some objects are found, some of them twice, and some boxes are near nothing."""
    corners = rng.uniform(5, 60, (count := rng.integers(6), 4))
    corners[:, 2:] += corners[:, :2]
    truth = Truth(corners, rng.integers(3, size=count), rng.random(count) < 0.15)
    near = rng.integers(count or 1, size=2 * count)
    found = np.vstack([corners[near] + rng.normal(0, 1, (len(near), 4)), [[1, 2, 30, 40]]])
    scores = rng.random(len(found)).astype(np.float32)
    return truth, Detections(found, scores, np.append(truth.categories[near], rng.integers(4)))


def coco_map(images):
    def records(part, key, field):
        return [
            {
                "image_id": image,
                "category_id": int(kind),
                "bbox": [x, y, x1 - x, y1 - y],
                key: value,
            }
            for image, each in enumerate(images)
            for (x, y, x1, y1), kind, value in zip(
                each[part].corners, each[part][1 + part], getattr(each[part], field), strict=True
            )
        ]

    objects = records(0, "iscrowd", "is_crowd")
    (truth := COCO()).dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": kind} for kind in range(4)],
        "annotations": [each | {"id": id, "area": 1} for id, each in enumerate(objects, 1)],
    }
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(records(1, "score", "scores")), "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    return 100 * evaluation.stats[0]


@pytest.mark.parametrize("seed", range(4))
def test_the_score_and_each_resample_are_pycocotools(seed):
    rng, matches = np.random.default_rng(seed), Matches()
    images = [random_image(rng) for _ in range(12)]
    for image in images:
        matches.add(*image)
    assert 10 < matches.score() == pytest.approx(coco_map(images))
    drawn = np.sort(rng.integers(12, size=12))
    (resampled,) = matches.resampled(np.bincount(drawn, minlength=12)[None])
    assert resampled == pytest.approx(coco_map([images[index] for index in drawn]))


def test_only_a_classs_best_hundred_boxes_count():
    corners = np.array([[0, 0, 9, 9], [20, 20, 29, 29]], float)
    truth = Truth(corners, np.zeros(2, int), np.zeros(2, bool))
    boxes = np.vstack([corners[1:], corners[:1], np.tile([50.0, 50, 60, 60], (99, 1))])
    found = Detections(boxes, np.linspace(0.1, 0.9, 101, dtype=np.float32), np.zeros(101, int))
    matches = Matches()
    matches.add(truth, found)
    assert 0 < matches.score() == pytest.approx(coco_map([(truth, found)]))


def test_the_expected_drop_is_none_for_equal_boxes_and_grows_with_their_error():
    rng = np.random.default_rng(0)
    found = [random_image(rng)[1] for _ in range(20)]

    def tables(error):
        moved = (
            f._replace(corners=f.corners + rng.normal(0, error, f.corners.shape)) for f in found
        )
        return np.array([as_table(each) for each in moved])

    none, little, much = (expected_map_drop(tables(0), tables(error)) for error in (0, 0.7, 3))
    assert 0 == none < little < much / 3
