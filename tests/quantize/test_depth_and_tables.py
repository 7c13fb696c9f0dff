"""The quantizer on deep graphs, and on values that come from a table."""

import csv

import numpy as np
import onnx
import pytest

from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.quantize.driver import quantize_file
from helpers.data import export, inputs_for
from helpers.graphs import Builder, reference
from helpers.precisions import INT8, quantize


def test_a_deeper_graph_is_not_run_more_often(tmp_path, monkeypatch):
    runs, run = [], OnnxRuntime.run
    monkeypatch.setattr(OnnxRuntime, "run", lambda *given: runs.append(1) or run(*given))
    monkeypatch.setattr("bitsweep.quantize.sensitivity.tracing._MOST_SEGMENTS", 32)

    def count(depth):
        rng, g = np.random.default_rng(0), Builder()
        x, folder = g.input([1, 4]), tmp_path / str(depth)
        for _ in range(depth):
            x = g("Abs", g("MatMul", x, np.linalg.qr(rng.normal(size=(4, 4)))[0]))
        path, info = export(g.model(x), folder)
        inputs_for(info, "calibration", count=2)
        runs.clear()
        quantize_file(path, folder / "calibration.json", INT8, 1, folder / "q.onnx", folder / "l")
        with (folder / "l").open(newline="") as file:
            shares = [float(line["sensitivity"]) for line in csv.DictReader(file)]
        assert len(shares) == depth and sum(shares) == pytest.approx(100, abs=0.01)
        return len(runs)

    assert count(120) <= count(40)


@pytest.mark.parametrize("ids", [None, [2, 0, 1, 2], [0, 1, 1, 0]])
def test_every_row_of_a_table_keeps_its_value(tmp_path, ids):
    g = Builder()
    rows = g("Gather", [[0], [1], [5]], g.input([1], "int64"))
    path, info = export(g.model(g("MatMul", rows, [[1, 2]])), tmp_path)
    if ids:
        np.savez(tmp_path / "ids.npz", input0=np.array(ids))
    inputs = inputs_for(info, "calibration", ids and tmp_path / "ids.npz", count=16)
    model = quantize(path, inputs)
    onnx.checker.check_model(model)
    got = [reference(model, np.array([index]))[0][0] for index in range(3)]
    np.testing.assert_allclose(got, [[0, 0], [1, 2], [5, 10]], atol=0.06)


def test_the_users_arrays_set_the_range(tmp_path):
    g = Builder()
    counts = g("Cast", g.input([1, 1], "int64"), to=onnx.TensorProto.FLOAT)
    path, info = export(g.model(g("MatMul", counts, [[1, 2]])), tmp_path)
    np.savez(tmp_path / "counts.npz", input0=np.array([[0], [400], [1000]]))
    model = quantize(path, inputs_for(info, "calibration", tmp_path / "counts.npz"))
    np.testing.assert_allclose(reference(model, np.array([[1000]]))[0], [[1000, 2000]], rtol=0.01)
