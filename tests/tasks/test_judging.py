"""From a model and its data to the recommendation. Altered ONNX files stand for the libraries."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

from bitsweep.cli import main
from bitsweep.report.history import read_summary
from bitsweep.report.summary import write_summary
from helpers.data import write_listed
from helpers.graphs import Builder
from helpers.judging import EYE, NOISE, X, arrays, decibels, linear, swept, winner


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_regression_is_not_judged_by_its_highest_output():
    rows, result = swept(linear(EYE), arrays(), w1a1=linear(0.3 * EYE))
    assert rows["w1a1"].snr_db == pytest.approx(decibels(0.3 * X, X), abs=0.01)
    assert result.best is rows["fp32"] and rows["w1a1"].agreement is None
    assert "not scored as a classifier" in rows["w1a1"].notes
    assert main(["report", "results"]) == 0
    assert "signal-to-noise" in next(Path("report/figures").glob("*tradeoff*")).read_text()


def test_a_class_that_never_changes_does_not_vouch_for_a_row():
    bias = 9.0 * EYE[0]
    exact, wrong = (linear(w, bias, lambda g, y: [g("LogSoftmax", y)]) for w in (EYE, 0 * EYE))
    rows, result = swept(exact, arrays(), w1a1=wrong)
    assert rows["w1a1"].agreement == 100 and result.best is rows["fp32"]


@pytest.mark.parametrize(
    "ending",
    [
        lambda g, y: [g("Gather", g.constant(1000 + np.arange(8), "int64"), winner(g, y))],
        lambda g, y: [g("Cast", g("Add", winner(g, y), g.constant(1, "int64")), to=6)],
        lambda g, y: [g("Cast", winner(g, y), to=TensorProto.FLOAT)],
        lambda g, y: [g("ReduceMax", y), winner(g, y)],
    ],
    ids=["looked up", "from one", "as a float", "after its score"],
)
def test_a_class_number_is_right_or_wrong_and_never_near(ending):
    weights = EYE + 0.3 * NOISE
    rows, result = swept(linear(EYE, 0, ending), arrays(), w4a4=linear(weights, 0, ending))
    expected = 100 * np.mean((X @ weights).argmax(1) == X.argmax(1))
    assert rows["w4a4"].agreement == pytest.approx(expected) and result.best is rows["fp32"]


def test_an_empty_mask_is_not_nearly_right():
    def mask(threshold):
        return linear(EYE, 0, lambda g, y: [g("Greater", y, threshold)])

    rows, result = swept(mask(2.6), arrays(), int8=mask(2.8), w1a1=mask(99))
    assert rows["int8"].agreement == pytest.approx(100 * (X > 2.8).sum() / (X > 2.6).sum())
    assert rows["w1a1"].agreement == 0 and result.best is rows["fp32"]


def test_outputs_of_other_lengths_are_not_taken_for_exact():
    def above(threshold):
        g = Builder()
        x = g("Reshape", g.input([1, 8]), g.constant([8], "int64"))
        return g.model(g("Compress", x, g("Greater", x, threshold)))

    rows, result = swept(above(-1), arrays(), w1a1=above(99))
    assert rows["w1a1"].snr_db == pytest.approx(0) and result.best is rows["fp32"]


def test_the_references_own_error_in_a_faint_output_is_no_noise():
    def sigmoid(g, y):
        return [g("Reciprocal", g("Add", g("Exp", g("Neg", y)), 1))]

    blind = linear(0.1 * EYE, -17, lambda g, y: [g("Sigmoid", y)])
    rows, result = swept(blind, arrays(), "signal", int8=linear(0.1 * EYE, -17, sigmoid))
    assert result.best is rows["int8"] and "too near zero" in rows["int8"].notes
    assert "its export is hardly checked" in rows["int8"].notes


def test_labels_in_an_npz_decide():
    weights = EYE + 0.07 * NOISE
    floats, narrow = X.argmax(1), (X @ weights).argmax(1)
    labels = np.where(np.cumsum(floats != narrow) % 2, narrow, floats)
    rows, result = swept(linear(EYE), arrays(label=labels, ids=labels), int8=linear(weights))
    assert rows["fp32"].top1 == pytest.approx(100 * np.mean(floats == labels))
    assert rows["int8"].top1 == pytest.approx(100 * np.mean(narrow == labels))
    assert result.best is rows["int8"] and rows["int8"].agreement < 99
    assert "neither as inputs nor as labels: 'ids'" in rows["int8"].notes


def test_a_float_model_that_only_gives_the_commonest_label_is_near_chance():
    labels = (np.arange(200) % 10 == 0).astype(int)
    exact, wrong = (linear(weights, 9.0 * EYE[0]) for weights in (EYE, 4 * NOISE * (EYE == 0)))
    rows, result = swept(exact, arrays(label=labels), w1a1=wrong)
    assert "top-1 of 90.0 on 200 inputs is near chance (90)" in result.warnings[0]
    assert result.best is rows["fp32"]


def image_classifier(seed, classes=1000):
    g, weights = Builder(), np.random.default_rng(seed).normal(size=(192, classes))
    return g.model(g("MatMul", g("Flatten", g.input(["N", 3, 8, 8])), weights))


def test_no_recommendation_rests_on_a_top1_near_chance():
    images = write_listed(Path("photos").absolute(), [1, 2] * 6)
    rows, result = swept(image_classifier(0), images, w1a1=image_classifier(1))
    assert rows["fp32"].top1 == 0 and result.best is rows["fp32"]
    assert "near chance" in result.warnings[0] and "near chance" in rows["w1a1"].notes
    assert "is estimated to keep 99%" in result.sentences[0]


def test_1008_outputs_get_no_top1_in_an_unknown_order():
    rows, _ = swept(image_classifier(0, 1008), write_listed(Path("photos").absolute(), [1, 2]))
    assert rows["fp32"].top1 is None
    assert "the order of its 1008 classes is not known" in rows["fp32"].notes


def test_the_winner_of_a_top_k_is_a_class():
    def ending(g, y):
        g.nodes.append(helper.make_node("TopK", [y, g.constant([1], "int64")], ["best", "which"]))
        return ["best", "which"]

    rows, _ = swept(linear(EYE, 0, ending), arrays(label=np.abs(X).argmax(1)))
    assert rows["fp32"].top1 == pytest.approx(100 * np.mean(X.argmax(1) == abs(X).argmax(1)))


@pytest.mark.parametrize(
    ("data", "status", "text"),
    [(X, 1, "signal-to-noise ratio fell"), (X[::-1] + 1, 0, "the inputs differ")],
)
def test_compare_knows_data_by_its_content(capsys, data, status, text):
    swept(linear(EYE), arrays(), int8=linear(EYE + 0.01 * NOISE))
    shutil.move("results", "before")
    renamed = Path(arrays(input0=data)).rename("renamed.npz" if status else "data.npz")
    swept(linear(EYE), renamed, int8=linear(EYE + 0.1 * NOISE))
    assert main(["compare", "before", "results"]) == status
    assert text in capsys.readouterr().out


def test_numbered_rows_without_a_digest_are_not_taken_for_the_same(capsys):
    swept(linear(EYE), arrays(), int8=linear(EYE + 0.01 * NOISE))
    lines = read_summary(Path("results")).rows
    for line in lines:
        line.inputs_digest = None
    write_summary(lines, {}, Path("before"))
    swept(linear(EYE), arrays(input0=X + 1), int8=linear(EYE + 0.1 * NOISE))
    assert main(["compare", "before", "results"]) == 0
    assert "did not record the content" in capsys.readouterr().out
