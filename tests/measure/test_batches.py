"""The reference computes the few samples of a batch once, and a fault in any row still fails."""

import itertools

import numpy as np
import onnx
import pytest

from bitsweep.measure.checking.repeats import Repeats, filling_order
from bitsweep.measure.checking.segments import Segments
from bitsweep.results.model import ModelInfo, TensorInfo
from bitsweep.support.errors import BitsweepError
from helpers.cuda import target, without_nvcc  # noqa: F401
from helpers.faults import transformer
from helpers.graphs import Builder
from helpers.precisions import bundled
from helpers.verifying import Row

BATCH, LATE = 12, 10


@pytest.fixture
def checked_rows(monkeypatch):
    """How many rows the reference computed in each of its runs."""
    counts, check = [], Segments.check

    def counting(self, inputs, *others):
        counts.append(len(inputs[0]))
        check(self, inputs, *others)

    monkeypatch.setattr(Segments, "check", counting)
    return counts


def classifier(spoil=lambda g, x: x, decides=False):
    """`spoil` changes the first layer's result."""
    rng, g = np.random.default_rng(0), Builder()
    first, second = rng.normal(0, 0.3, (16, 3, 3, 3)), rng.normal(0, 0.1, (16 * 4 * 4, 5))
    hidden = spoil(g, g("Relu", g("Conv", g.input(["N", 3, 6, 6]), first)))
    scores = g("Gemm", g("Flatten", hidden), second, [40 * decides, 0, 0, 0, 0])
    return g.model(g("ArgMax", scores, axis=1) if decides else scores)


def scaled_late_row(g, x):
    return g("Mul", x, np.where(np.arange(BATCH) == LATE, 1.01, 1).reshape(-1, 1, 1, 1))


def late_row_from_its_twin(g, x):
    """In the batch that is watched, both rows hold the same sample."""
    order, rows = filling_order(4, BATCH), np.arange(BATCH)
    rows[LATE] = order.index(order[LATE])
    return g("Gather", x, g.constant(rows, "int64"))


@pytest.mark.parametrize(
    ("network", "precision"), [(classifier, None), (transformer, "int8")], ids=["cnn", "attention"]
)
def test_the_reference_computes_each_sample_once(tmp_path, checked_rows, network, precision):
    row = Row(network(), tmp_path, precision and bundled(precision), BATCH)
    assert row.compile().verify()["method"] == "kernels"
    assert checked_rows == [4]


@pytest.mark.parametrize(
    ("spoil", "decides"),
    [(scaled_late_row, False), (scaled_late_row, True), (late_row_from_its_twin, False)],
)
def test_a_fault_in_one_late_row_fails(tmp_path, spoil, decides):
    row = Row(classifier(decides=decides), tmp_path, batch=BATCH)
    with pytest.raises(BitsweepError, match="compiled model is wrong"):
        row.compile(classifier(spoil, decides)).verify()


@pytest.mark.usefixtures("without_nvcc")
def test_a_gpus_batch_is_checked_in_the_same_way(tmp_path, checked_rows):
    row = Row(classifier(), tmp_path, batch=BATCH, target=target("sm_90"))
    assert row.compile().verify()["method"] == "kernels" and checked_rows == [4]
    onnx.save(classifier(scaled_late_row), row.source)
    with pytest.raises(BitsweepError, match="compiled model is wrong"):
        row.verify()


def test_a_model_that_mixes_its_rows_is_checked_whole(tmp_path, checked_rows, monkeypatch):
    # The results then take the way of those that do not fit in memory.
    monkeypatch.setattr("bitsweep.measure.checking.trace._MOST_HELD_BYTES", 0)
    model = classifier(lambda g, x: g("Add", x, g("ReduceSum", x, g.constant([0], "int64"))))
    row = Row(model, tmp_path, batch=BATCH)
    assert row.compile().verify()["status"] == "ok" and checked_rows == [4, BATCH]
    onnx.save(classifier(), row.source)
    with pytest.raises(BitsweepError, match="compiled model is wrong"):
        row.verify()


def repeats_of(order):
    tensor = TensorInfo(name="x", dtype="int64", shape=(1,))
    return Repeats.of([np.array(order)], ModelInfo(inputs=(tensor,), outputs=(), fixed_batch=None))


@pytest.mark.parametrize(("samples", "batch"), [(2, 5), (3, 32), (4, 8), (4, 32), (4, 100)])
def test_any_two_rows_differ_in_one_of_the_orders(samples, batch):
    first = repeats_of(filling_order(samples, batch))
    batches = np.array([repeats.batch[0] for repeats in (first, *first.reordered())])
    assert all(set(rows) == set(range(samples)) for rows in batches)
    assert len(set(map(tuple, batches.T))) == batch


@pytest.mark.parametrize("shape", [(-1, 3, 5), (3, -1, 5), (3, 5, -1)])
def test_the_rows_are_found_along_any_axis_and_one_bit_tells_them_apart(shape):
    repeats, axis = repeats_of(order := filling_order(4, 8)), shape.index(-1)
    samples = np.random.default_rng(0).random([4 if size < 0 else size for size in shape], "f4")
    whole = samples.take(order, axis)
    for merged in (shape, (-1, 5) if axis < 2 else (3, -1)):
        np.testing.assert_array_equal(
            repeats.without_copies(whole.reshape(merged)), samples.reshape(merged)
        )
    for index in itertools.islice(np.ndindex(whole.shape), 0, None, 7):
        spoiled = whole.copy()
        spoiled[index] = np.nextafter(spoiled[index], np.float32(2))
        assert repeats.without_copies(spoiled).shape == whole.shape
