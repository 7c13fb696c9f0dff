"""An .npz: its values, its labels and its identity."""

import numpy as np
import pytest

from bitsweep.support.errors import BitsweepError
from bitsweep.sweep.config.resolve import resolve_sweep
from helpers.data import describe, inputs_for

X = np.arange(40.0).reshape(20, 2)
LABELS = np.arange(20) % 3


def read(tmp_path, dtype="float32", save=np.savez, name="a.npz", **arrays):
    save(tmp_path / name, **arrays)
    return inputs_for(describe(tmp_path, 3, (2,), dtype), path=tmp_path / name, pooled=True)


@pytest.mark.parametrize(
    ("dtype", "value", "shown"),
    [
        ("float32", np.nan, "NaN"),
        ("float32", np.inf, "inf"),
        ("float32", -np.inf, "-inf"),
        ("float32", -1e300, r"-1e\+300"),
        ("float16", 70_000, "70000"),
        ("int32", 2**31, "2147483648"),
        ("uint8", -1, "-1"),
        ("int64", np.nan, "NaN"),
    ],
)
def test_a_value_that_the_input_cannot_hold_is_named(tmp_path, dtype, value, shown):
    x = X.astype(type(value))
    x[13, 1] = value
    with pytest.raises(BitsweepError, match=f"{dtype}, but sample 13 holds {shown}"):
        read(tmp_path, dtype, x=x)


def test_an_additive_mask_may_hold_minus_infinity(tmp_path):
    inputs = read(tmp_path, x=np.tile([0, -np.inf], (20, 1)))
    assert inputs.sample(0)[0].tolist() == [[0, -np.inf]]


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "label": LABELS},
        {"features": X, "Labels": LABELS[:, None].astype(float)},
        {"x": X, "y": np.eye(3)[LABELS]},
    ],
)
def test_labels_stay_with_their_samples(tmp_path, arrays):
    inputs = read(tmp_path, **arrays)
    for each, count in ((inputs, 18), (inputs.only(lambda index: index % 2), 9)):
        expected = [batch[0][0, 0] / 2 % 3 for batch, _ in each.batches()]
        assert each.labels.tolist() == expected and len(expected) == count
    assert not inputs.notes


@pytest.mark.parametrize(
    ("others", "note"),
    [
        ({"label": LABELS + 1}, "'label' are not used: they must be whole numbers from 0 to 2"),
        ({"label": LABELS[:5]}, "'label' are not used: they must be 20 class numbers"),
        ({"label": LABELS.astype(str)}, "'label' are not used"),
        ({"label": LABELS.astype(object)}, "'label' are not used"),
        ({"y": np.full((20, 3), 0.3)}, "'y' are not used"),
        ({"truth": LABELS}, "neither as inputs nor as labels: 'truth'"),
    ],
)
def test_an_array_that_is_not_used_gets_a_note(tmp_path, others, note):
    inputs = read(tmp_path, x=X, **others)
    assert inputs.labels is None and note in "".join(inputs.notes)


def test_arrays_are_identified_by_their_content(tmp_path):
    first = read(tmp_path, x=X).digest
    narrow = X.astype(np.float32)
    assert read(tmp_path, save=np.savez_compressed, name="b.npz", x=narrow).digest == first
    others = read(tmp_path, x=X + 1).digest, read(tmp_path, x=X, label=LABELS).digest
    assert len({first, *others}) == 3


@pytest.mark.parametrize("key", ["dataset.path", "calibration.path"])
def test_a_model_is_checked_on_the_users_arrays(tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", x=X + 16000)
    split = resolve_sweep([f"{key}=a.npz"]).splits["check"]
    inputs = inputs_for(describe(tmp_path, 3, (2,), "int64"), **split.model_dump())
    rows = {tuple(batch[0][0]) for batch, _ in inputs.batches()}
    assert len(rows) == 4 and rows < set(map(tuple, X + 16000))
