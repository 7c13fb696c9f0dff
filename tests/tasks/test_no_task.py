"""With no task, changed decisions count, padding does not, and decibels alone ship nothing."""

from pathlib import Path

import numpy as np
import pytest

from bitsweep.cli import main
from helpers.graphs import Builder
from helpers.judging import EYE, NOISE, arrays, decibels, linear, swept

RNG = np.random.default_rng(0)
TABLE, TABLE_NOISE = RNG.normal(size=(2, 300, 5))
MASK = np.arange(12) < RNG.integers(3, 12, size=(100, 1))
IDS = RNG.integers(1, len(TABLE), MASK.shape) * MASK


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def named(model, inputs=(), outputs=()):
    values = [*zip(model.graph.input, inputs, strict=False)]
    values += zip(model.graph.output, outputs, strict=False)
    names = {value.name: name for value, name in values}
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for value, name in values:
        value.name = name
    return model


def tagger(table, outputs=("y",), ending=lambda g, y: [y]):
    g = Builder()
    ids, _ = g.input(["N", 12], "int64"), g.input(["N", 12], "int64")
    model = g.model(*ending(g, g("Gather", g.constant(table), ids)))
    return named(model, ("input_ids", "attention_mask"), outputs)


def sentences():
    np.savez("data.npz", input_ids=IDS, attention_mask=MASK.astype(np.int64))
    return "data.npz"


def with_other_padding(table):
    return np.vstack([-50 * table[:1], table[1:]])


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("y", lambda g, y: [y]),
        ("y", lambda g, y: [g("LogSoftmax", y)]),
        ("logits", lambda g, y: [g("Transpose", y, perm=[0, 2, 1])]),
    ],
    ids=["bare", "log softmax", "classes first"],
)
def test_a_changed_tag_counts_and_padding_does_not(name, ending):
    near, far = with_other_padding(TABLE), with_other_padding(TABLE + 0.04 * TABLE_NOISE)
    models = (tagger(table, [name], ending) for table in (TABLE, near + 1e-5, far))
    rows, result = swept(next(models), sentences(), fp16=next(models), int8=next(models))
    changed = ((TABLE.argmax(1) != far.argmax(1))[IDS] & MASK).any(axis=1).sum()
    assert changed > 1 and rows["int8"].score == pytest.approx(100 - changed)
    assert rows["int8"].snr_db > 20 and rows["fp16"].score == 100
    assert result.best is rows["fp16"]
    assert f"a changed decision in {changed} of 100 inputs" in " ".join(result.sentences)


def test_the_ratio_is_that_of_the_real_tokens():
    far = with_other_padding(TABLE + 0.04 * TABLE_NOISE)
    rows, _ = swept(tagger(TABLE), sentences(), "signal", int8=tagger(far))
    assert rows["int8"].snr_db == pytest.approx(
        decibels(far[IDS[MASK]], TABLE[IDS[MASK]]), abs=0.01
    )
    assert rows["int8"].judged_by == "snr_db"


def test_an_answers_span_is_picked_among_the_real_tokens():
    def ends(g, y):
        return [g("Gather", y, g.constant(end, "int64"), axis=2) for end in (0, 1)]

    far = with_other_padding(TABLE + 0.05 * TABLE_NOISE)
    exact, narrow = (tagger(table, ["start_logits", "end_logits"], ends) for table in (TABLE, far))
    rows, result = swept(exact, sentences(), int8=narrow)
    spans = [np.where(MASK[..., None], t[IDS][..., :2], -np.inf).argmax(1) for t in (TABLE, far)]
    assert rows["int8"].score == pytest.approx((spans[0] == spans[1]).all(axis=1).sum())
    assert result.best is rows["fp32"]


def test_a_changed_frame_counts_and_the_silence_after_a_clip_does_not():
    def recognizer(weights, bias):
        g = Builder()
        frames = g("Reshape", g.input(["N", 640]), g.constant([-1, 10, 64], "int64"))
        return named(g.model(g("Add", g("MatMul", frames, weights), bias)), outputs=["logits"])

    weights, noise = np.random.default_rng(1).normal(size=(2, 64, 16))
    frames = np.random.default_rng(2).normal(size=(30, 10, 64)) * (np.arange(10) < 6)[:, None]
    far, bias = weights + 0.03 * noise, 1e-4 * np.arange(16)
    data = arrays(input0=frames.reshape(30, -1).astype(np.float32))
    rows, _ = swept(recognizer(weights, bias), data, int8=recognizer(far, -bias))
    same = ((frames @ weights).argmax(2) == (frames @ far).argmax(2))[:, :6].all(axis=1)
    assert 0 < rows["int8"].score == pytest.approx(100 * same.mean()) and not same.all()


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: linear(weights),
        lambda weights: named(linear(weights[:, :1]), outputs=["logits"]),
        lambda weights: named(linear(weights, 99 * EYE[0]), outputs=["logits"]),
    ],
    ids=["a vector", "one score, which may rank", "a decision that never varies"],
)
def test_decibels_alone_ship_nothing(make):
    rows, result = swept(make(EYE), arrays(), int8=make(EYE + 1e-4 * NOISE))
    assert rows["int8"].snr_db > 60 and result.best is rows["fp32"]
    assert main(["report", "results"]) == 0
    page = Path("report/report.html").read_text()
    assert "int8 with O3 takes 0.50 ms" in page and "task: signal" in page
    assert (
        "export results/runs/m/host/fp32" in page and "export results/runs/m/host/int8" not in page
    )


def test_decibels_decide_for_a_stated_signal():
    narrow = {"int8": linear(EYE + 0.07 * NOISE), "w4a4": linear(EYE + 0.3 * NOISE)}
    rows, result = swept(linear(EYE), arrays(), "signal", **narrow)
    assert result.best is rows["int8"] and result.export_command and not result.advice
