"""The layer table weighs only the outputs that the model's task reads."""

import csv

import numpy as np
import pytest

from bitsweep.data.settings import Split
from bitsweep.quantize.driver import quantize_file
from bitsweep.results.task import StatedTask
from bitsweep.tasks.preprocess import preprocess
from helpers.data import export
from helpers.graphs import Builder
from helpers.precisions import bundled


def shares(folder, task, has_pooler):
    rng, g = np.random.default_rng(0), Builder()
    first, second, third = rng.normal(size=(3, 16, 16)) / 4
    vector = g("MatMul", g("Tanh", g("MatMul", g.input(["N", 16]), first)), second)
    pooled = [g("Sin", g("MatMul", g("Tanh", vector), 9 * third[:, :8]))] if has_pooler else []
    return shares_of(g.model(vector, *pooled), folder, task)


def shares_of(model, folder, task, data=None):
    path, info = export(model, folder)
    split, inputs = Split(name="calibration", count=16, path=data), folder / "calibration.json"
    preprocess(info, split, {}, inputs, StatedTask.model_validate(task))
    precision = bundled("int8", float_below_db=None)
    quantize_file(path, inputs, precision, 1, folder / "int8.onnx", folder / "layers.csv")
    with (folder / "layers.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["operator"] in ("MatMul", "Gemm")]
    return [float(row["sensitivity"]) for row in rows]


@pytest.mark.parametrize("task", [{"name": "embedding", "output": "matmul2"}, "classification"])
def test_a_layer_that_only_an_unused_output_reads_has_no_share(tmp_path, task):
    *used, pooler = shares(tmp_path / "with", task, has_pooler=True)
    assert pooler == 0
    assert used == pytest.approx(shares(tmp_path / "without", task, has_pooler=False), abs=0.1)


def test_a_signal_uses_every_output(tmp_path):
    assert shares(tmp_path, "signal", has_pooler=True)[-1] > 10


def test_a_layer_that_only_reaches_the_padding_has_no_share(tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    ids, mask = (g.input(["N", 6], "int64", name) for name in ("input_ids", "attention_mask"))
    tokens = g("Gather", rng.normal(size=(20, 16)), ids)
    is_real = g("Unsqueeze", g("Cast", mask, to=1), g.constant([2], "int64"))
    real, padded = (g("MatMul", tokens, weights) for weights in rng.normal(size=(2, 16, 16)))
    model = g.model(g("Add", real, g("Mul", padded, g("Sub", 1, is_real))))
    masks = (np.arange(6) < rng.integers(1, 6, (16, 1))).astype(np.int64)
    np.savez(
        data := str(tmp_path / "a.npz"),
        input_ids=rng.integers(20, size=(16, 6)),
        attention_mask=masks,
    )
    first, second = shares_of(model, tmp_path, "signal", data)
    assert first > 10 and second == 0
