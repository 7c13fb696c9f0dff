"""Heads that name each box's class: a user's own, and YOLO's that choose their boxes themselves."""

import numpy as np
import pytest
import torch
from torchvision import ops

from bitsweep.results.task import StatedTask
from bitsweep.support.errors import BitsweepError
from bitsweep.tasks.detection.detector import Detector
from bitsweep.tasks.detection.suppression import detect
from helpers.painted import (
    HEIGHT,
    NAMES,
    WIDTH,
    describe,
    rectangles,
    scored,
    write_coco,
    write_yolo,
)

CELLS = 126
"""Of YOLO's three grids, on the painted models' input."""


def detections(outputs, **options):
    task = StatedTask.model_validate({"name": "detection", **options})
    return detect(Detector(describe(lambda _: outputs, task=task), None), outputs)


def with_classes(outputs, width, height):
    fractions, scores = outputs
    return fractions * [width, height, width, height], scores.max(axis=1), scores.argmax(axis=1)


def with_scores(outputs, width, height):
    corners, scores, classes = with_classes(outputs, width, height)
    return corners, scores[:, None] * np.eye(3)[classes]


@pytest.mark.parametrize("head", ["with_classes", "with_scores", "three outputs", "six columns"])
@pytest.mark.parametrize(("seed", "options"), [(0, {}), (1, {"iou": 0.3})])
def test_every_form_of_boxes_is_suppressed_as_torchvision_does(head, seed, options):
    rng = np.random.default_rng(seed)
    fractions = (rng.uniform(0, 0.3, (200, 4)) + np.r_[0, 0, 0.5, 0.5]).astype(np.float32)
    outputs = [fractions, rng.uniform(0.1, 1, (200, 3)).astype(np.float32)]
    corners, scores, classes = with_classes(outputs, WIDTH, HEIGHT)
    tensors = map(torch.from_numpy, (corners.astype(np.float32), scores, classes))
    kept = ops.batched_nms(*tensors, options.get("iou", 0.65)).numpy()
    if head == "three outputs":
        found = detections([corners, scores, classes], head="boxes", **options)
    elif head == "six columns":
        found = detections([np.column_stack([corners, scores, classes])], head="boxes", **options)
    else:
        found = detections(outputs, head={"_target_": f"{__name__}.{head}"}, **options)
    assert 0 < len(kept) < 100
    for ours, theirs in zip(found, (corners, scores, classes), strict=True):
        np.testing.assert_allclose(ours, theirs[kept], rtol=1e-5)


def end_to_end(rows=300, columns=6, order=(0, 1, 2)):
    def model(pixels):
        corners, classes = rectangles(pixels[:, : len(order)], order)
        table = np.zeros((1, rows, columns), np.float32)
        table[0, : len(classes), :6] = np.column_stack([corners, [0.9] * len(classes), classes])
        return [table]

    return model


@pytest.mark.parametrize("head", ["yolov5", "yolov8", "yolov10"])
@pytest.mark.parametrize("options", [{}, {"classes": NAMES}, {"class_count": 3}])
def test_chosen_boxes_in_six_columns_are_read_as_such(tmp_path, head, options):
    task = {"name": "detection", "head": head, **options}
    assert scored(end_to_end(), task, write_coco(tmp_path)).score == 100


def test_two_classes_of_chosen_boxes_are_no_transposed_yolov8(tmp_path):
    task = {"name": "detection", "head": "yolov8", "classes": NAMES[:2]}
    assert scored(end_to_end(order=(0, 1)), task, write_coco(tmp_path)).score == 100


def test_a_transposed_yolov8_of_two_classes_stays_one():
    table = np.zeros((1, CELLS, 6), np.float32)
    table[0, 7] = [30, 20, 10, 10, 0, 0.8]
    corners, _, classes = detections([table], head="yolov8")
    assert (corners.tolist(), classes.tolist()) == ([[25, 15, 35, 25]], [1])


def test_chosen_boxes_are_not_suppressed_again():
    table = np.zeros((1, 300, 6), np.float32)
    table[0, :2] = [[0, 0, 40, 40, 0.9, 1], [1, 0, 41, 40, 0.8, 1]]
    assert len(detections([table], head="yolov8")[0]) == 2


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (end_to_end(rows=CELLS), r"\[1, 126, 6\] of task.head yolov8 ends in class numbers"),
        (lambda pixels: [end_to_end()(pixels)[0] + 0.5], "yolov8 .* holds no class numbers"),
        (end_to_end(columns=38), r"task.head yolov8 reads .* \[1, 300, 38\]"),
    ],
)
def test_an_output_that_only_looks_like_the_heads_is_refused(tmp_path, model, message):
    with pytest.raises(BitsweepError, match=message):
        scored(model, {"name": "detection", "head": "yolov8"}, write_yolo(tmp_path))


@pytest.mark.parametrize("framing", [{}, {"crop_mode": "squash"}])
def test_a_detector_sees_the_whole_image_unless_a_crop_is_stated(tmp_path, framing):
    task, data = {"name": "detection", "head": "yolov10"}, write_coco(tmp_path)
    how = {"mean": [0, 0, 0], "std": [1, 1, 1], **framing}
    assert scored(end_to_end(), task, data, how).score == 100
    assert scored(end_to_end(), task, data, how | {"crop": 0.7}).score < 90
