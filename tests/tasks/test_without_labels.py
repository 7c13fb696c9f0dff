"""Without labels, the limit applies to an estimate of the loss. Labels that are hidden check it."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from bitsweep.data.annotated.annotated_set import Truth
from bitsweep.tasks.detection import expected_map_drop
from bitsweep.tasks.detection.average_precision import Detections, Matches
from bitsweep.tasks.expected_drop import Leaders, expected_top1
from bitsweep.tasks.segmentation import expected_iou
from bitsweep.tasks.segmentation.overlaps import Overlaps
from helpers.judging import EYE, NOISE, X, arrays, linear, swept, winner


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def calibrated(count, classes, separation, seed=0):
    """Labels, and the logits of the best classifier that there is for them."""
    rng = np.random.default_rng(seed)
    labels, seen = rng.integers(classes, size=count), rng.normal(size=(count, classes))
    seen[np.arange(count), labels] += separation
    return labels, separation * seen


def noisy(logits, noise, seed=1):
    return (logits + np.random.default_rng(seed).normal(0, noise, logits.shape)).argmax(axis=1)


@pytest.mark.parametrize(("classes", "separation"), [(2, 1.5), (10, 2.5), (100, 3.3)])
@pytest.mark.parametrize("noise", [0.2, 0.6])
@pytest.mark.parametrize("form", [lambda logits: logits, lambda logits: softmax(logits, axis=1)])
def test_the_estimate_is_the_loss_that_labels_would_show(classes, separation, noise, form):
    labels, logits = calibrated(40_000, classes, separation)
    answers, floats = noisy(logits, noise), logits.argmax(axis=1)
    loss = 100 * (np.mean(floats == labels) - np.mean(answers == labels))
    ours, reference, _ = expected_top1(Leaders.of(form(logits)), classes, answers)
    assert reference - ours == pytest.approx(loss, abs=0.25)
    assert reference == pytest.approx(100 * np.mean(floats == labels), abs=1)
    assert 100 * np.mean(answers != floats) > loss + 1


@pytest.mark.parametrize(("classes", "separation"), [(10, 2.5), (2, 3.3)], ids=["usual", "sure"])
def test_the_interval_covers_the_true_loss(classes, separation):
    labels, logits = calibrated(60_000, classes, separation)
    answers = noisy(logits, 0.4 * separation)
    change = 100 * (np.mean(answers == labels) - np.mean(logits.argmax(axis=1) == labels))
    parts = np.split(np.arange(len(labels)), 100)
    bounds = [expected_top1(Leaders.of(logits[part]), classes, answers[part])[2] for part in parts]
    assert sum(low <= change <= high for low, high in bounds) >= 85
    assert np.median([high - low for low, high in bounds]) < 2.5


def test_a_few_inputs_with_no_changed_answer_settle_nothing():
    _, logits = calibrated(6, 10, 2.5)
    _, _, (low, _) = expected_top1(Leaders.of(logits), 10, logits.argmax(axis=1))
    assert low < -1


@pytest.mark.parametrize("classes", [2, 1000])
def test_scores_of_a_small_scale_do_not_hide_a_loss(classes):
    _, logits = calibrated(1000, classes, 3)
    ours, reference, _ = expected_top1(Leaders.of(logits / 1e4), classes, noisy(logits, 9))
    assert ours < 0.9 * reference


@pytest.mark.parametrize(
    "ending", [lambda g, y: [g("Softmax", y)], lambda g, y: [winner(g, y)]], ids=["scores", "class"]
)
def test_near_ties_do_not_reject_a_classifier_and_real_losses_do(ending):
    near, far = 3 * (EYE + 0.07 * NOISE), 3 * (EYE + 0.4 * NOISE)
    narrow = {"int8": linear(near, 0, ending), "w4a4": linear(far, 0, ending)}
    rows, result = swept(linear(3 * EYE, 0, ending), arrays(), **narrow)
    chances = softmax(3 * X, axis=1)
    for name, weights in (("int8", near), ("w4a4", far)):
        answered = chances[np.arange(len(X)), (X @ weights).argmax(axis=1)]
        expected = 100 * (answered - chances.max(axis=1)).mean()
        assert rows[name].score_change == pytest.approx(expected, abs=1e-3)
        assert rows[name].score_change_low < expected < rows[name].score_change_high
    assert rows["int8"].agreement < 99 and rows["int8"].judged_by == "estimated_top1"
    assert result.best is rows["int8"] and result.export_command


def test_a_classifiers_loss_is_estimated_where_its_labels_are_of_no_use():
    exact, wrong = (linear(3 * w, 0, lambda g, y: [g("Softmax", y)]) for w in (EYE, EYE + NOISE))
    rows, result = swept(exact, arrays(label=X[::-1].argmax(axis=1)), w4a4=wrong)
    assert (rows["w4a4"].metric, rows["w4a4"].judged_by) == ("top1", "estimated_top1")
    assert result.best is rows["fp32"]


@pytest.mark.parametrize("channels", ["two logits", "one logit", "one probability"])
def test_the_estimate_of_miou_is_what_masks_would_show(channels):
    rng, count = np.random.default_rng(0), 12
    estimated = expected_iou.ExpectedOverlaps(), expected_iou.ExpectedOverlaps()
    measured, agreement = (Overlaps(), Overlaps()), Overlaps()
    for image in range(count):
        logits = np.tile(np.linspace(-14, 8, 90), (90, 1))
        truth = (rng.random(logits.shape) < expit(logits)).astype(int)
        winners = [
            (logits + rng.normal(0, noise, logits.shape) > 0).astype(int) for noise in (1, 0)
        ]
        scores = {
            "two logits": np.dstack([0 * logits, logits]),
            "one logit": logits[..., None],
            "one probability": expit(logits)[..., None],
        }
        expected_iou.add_image(estimated, scores[channels], winners, image)
        for tally, found in zip(measured, winners, strict=True):
            tally.add(truth, found)
        agreement.add(*winners)
    loss = measured[1].score() - measured[0].score()
    assert estimated[1].score() - estimated[0].score() == pytest.approx(loss, abs=0.3)
    assert 100 - agreement.score() > 3 * loss > 3


def test_the_estimate_of_map_is_what_boxes_would_show(monkeypatch):
    monkeypatch.setattr(expected_map_drop, "_DRAWN_IMAGES", 0)
    rng, count, kinds = np.random.default_rng(0), 150, np.zeros(10, int)
    estimated = expected_map_drop.DrawnMatches(count), expected_map_drop.DrawnMatches(count)
    measured, agreement = (Matches(), Matches()), Matches()
    corners = 200.0 * np.arange(10)[:, None] + [0, 0, 100, 100]
    for image in range(count):
        scores = rng.uniform(0.05, 1, 10)
        exists, is_sure = rng.random(10) < scores, scores >= 0.25
        objects = corners + rng.normal(0, 6, corners.shape)
        moved = corners + rng.normal(0, 2, corners.shape)
        both = Detections(moved, scores, kinds), Detections(corners, scores, kinds)
        expected_map_drop.add_image(estimated, list(map(expected_map_drop.as_table, both)), image)
        for tally, found in zip(measured, both, strict=True):
            tally.add(Truth(objects[exists], kinds[exists], kinds[exists] > 0), found)
        agreement.add(Truth(corners[is_sure], kinds[is_sure], kinds[is_sure] > 0), both[0])
    loss = measured[1].score() - measured[0].score()
    assert estimated[1].score() - estimated[0].score() == pytest.approx(loss, abs=1)
    assert 100 - agreement.score() > 3 * loss > 3
    assert estimated[0].resampled(np.ones((1, count), np.uint8)) == pytest.approx(
        estimated[0].score()
    )
