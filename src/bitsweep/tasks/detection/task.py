"""A model that finds objects: COCO's mAP, against labels or else the float model's sure boxes."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bitsweep.data.annotated.annotated_set import Truth
from bitsweep.data.annotated.draw import DETECTION
from bitsweep.data.inputs import Inputs
from bitsweep.models.image_input import placement
from bitsweep.results.accuracy import Accuracy
from bitsweep.results.model import ModelInfo
from bitsweep.results.predictions import Box, Prediction
from bitsweep.tasks.dense import Dense, FloatAgreement
from bitsweep.tasks.detection.average_precision import Detections, Matches, overlaps
from bitsweep.tasks.detection.detector import DetectionOptions, Detector
from bitsweep.tasks.detection.expected_map_drop import (
    DrawnMatches,
    add_image,
    as_table,
    expected_map_drop,
)
from bitsweep.tasks.detection.labels import UNKNOWN, BoxLabels
from bitsweep.tasks.detection.suppression import detect
from bitsweep.tasks.metric import Metric
from bitsweep.tasks.task import Arrays

MAP = Metric("map", "mAP", "%")
BOX_AGREEMENT = FloatAgreement("box_agreement", "box agreement with the float model", "%")
_SURE = 0.25
"""The score from which a box is shown, and from which the float model's stands for a label."""


class Detection(Dense):
    name, Options = DETECTION, DetectionOptions
    metrics, searched = (MAP, BOX_AGREEMENT), MAP
    tallies: tuple[Matches, Matches]
    estimated: tuple[DrawnMatches, DrawnMatches]

    def __init__(self, inputs: Inputs, reference: Sequence[int] = ()) -> None:
        super().__init__(inputs, reference)
        self._detector = Detector(inputs.model, self.preprocessing)
        self.tallies, self._last_class = (Matches(), Matches()), 0
        self.estimated = DrawnMatches(len(inputs)), DrawnMatches(len(inputs))

    @staticmethod
    def used_outputs(model: ModelInfo) -> Sequence[int]:
        """A bundled head reads neither a network's hidden states nor its raw grids."""
        indices = range(len(model.outputs))
        if isinstance(DetectionOptions(**model.task.options if model.task else {}).head, dict):
            return indices
        tables = (index for index in indices if len(model.outputs[index].shape) <= 3)
        return [index for index in tables if "hidden" not in model.outputs[index].name] or indices

    @cached_property
    def _labels(self) -> BoxLabels | None:
        return BoxLabels(self.data, self.inputs.model) if self.data else None

    def compare(self, index: int, size: tuple[int, int], got: Arrays, expected: Arrays) -> float:
        self._detector.require_fitting(expected)
        both = ours, floats = [self.detections(outputs, size) for outputs in (got, expected)]
        if self._labels:
            truth = self._labels.of(self.inputs.samples.items[index], size)
            truth = Truth(*(column[truth.categories != UNKNOWN] for column in truth))
        else:
            add_image(self.estimated, list(map(as_table, both)), index)
            sure = _sure(floats)
            truth = Truth(sure.corners, sure.classes, np.zeros(len(sure.classes), bool))
        for matches, found in zip(self.tallies, both, strict=True):
            matches.add(truth, found)
        self._last_class = int(floats.classes.max(initial=self._last_class))
        return _unexplained(ours, floats) + _unexplained(floats, ours)

    def score(self, result: Accuracy) -> None:
        super().score(result)
        if self.tallies[0].score() is not None:
            # Suppression inside a graph reorders its boxes, which is no disagreement.
            result.warning = result.agreement = result.agreement_hits = None
        if 0 < (count := len(self.inputs.model.class_names)) <= self._last_class:
            result.warning = (
                f"the model gives class {self._last_class}, but is taken to have {count}: set "
                "task.classes or task.class_count"
            )

    def predict(
        self, outputs: Arrays, size: tuple[int, int] | None, real_tokens: np.ndarray | None = None
    ) -> Prediction:
        size = self.size_or_default(size)
        corners, scores, classes = _sure(self.detections(outputs, size))
        rows = zip(np.clip(corners, 0, size * 2).tolist(), scores, classes, strict=True)
        return Prediction(
            boxes=[
                Box(name=self.class_name(int(kind)), score=float(score), corners=box)
                for box, score, kind in rows
            ]
        )

    def evidence(self, outputs: Arrays, count: int) -> np.ndarray:
        batch, size = self.inputs.model.fixed_batch or 1, self.size_or_default(None)
        images = (self._one(outputs, row, batch) for row in range(count))
        return np.stack([as_table(self.detections(image, size)) for image in images])

    def expected_loss(self, reference: np.ndarray, evidence: np.ndarray) -> float:
        return expected_map_drop(reference, evidence)

    def detections(self, outputs: Arrays, size: tuple[int, int]) -> Detections:
        """Of one image, in its own pixels: what is scored, and whose sure part is shown."""
        corners, scores, classes = detect(self._detector, outputs)
        corners = placement(size, self.inputs.model.inputs[0], self.preprocessing).in_image(corners)
        if self._detector.clips:
            corners = np.clip(corners, 0, size * 2)
        has_area = (corners[:, 2:] > corners[:, :2]).all(axis=1)
        return Detections(corners[has_area], scores[has_area], classes[has_area])


def _sure(found: Detections) -> Detections:
    return Detections(*(column[found.scores >= _SURE] for column in found))


def _unexplained(found: Detections, others: Detections) -> float:
    """How much of the sure boxes' scores no box of the same class among the others accounts for."""
    sure = _sure(found)
    shared = overlaps(sure.corners, others.corners).round(6) * others.scores
    best = np.where(sure.classes[:, None] == others.classes, shared, 0).max(axis=1, initial=0)
    return float(np.maximum(sure.scores - best, 0).sum())
