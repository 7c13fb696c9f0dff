"""A task and its metric, added by one class and one row."""

import csv
from pathlib import Path

import numpy as np
import onnx
import pytest

import bitsweep
from bitsweep.cli import main
from bitsweep.measure.accuracy import measure_accuracy
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.reference import predict_reference
from bitsweep.quantize.mixed.search import quantize_mixed
from bitsweep.report.summary import collect, write_summary
from bitsweep.results.quantization import MixedSearch
from bitsweep.sweep.workflow import paths
from bitsweep.targets.cpu_features import resolve
from bitsweep.tasks import table
from bitsweep.tasks.metric import Metric
from bitsweep.tasks.task import Task
from helpers.data import export, inputs_for
from helpers.graphs import Builder, reference
from helpers.precisions import bundled
from helpers.rows import finished_row
from helpers.stored import write_result

X = np.random.default_rng(0).normal(size=(30, 16)).astype(np.float32)
MIXING = np.eye(16) + np.random.default_rng(1).normal(0, 0.05, (16, 16))
ERROR = Metric("restoring_error", "restoring error", "units", direction=-1)


class Restoring(Task):
    """The output should be the input."""

    metrics, searched = (ERROR,), ERROR

    def __init__(self, inputs, reference=()):
        super().__init__(inputs, reference)
        self.errors = []

    @staticmethod
    def fits(model):
        return model.outputs[0].shape == model.inputs[0].shape

    def add(self, indices, given, got, expected):
        self.errors.append([abs(each[0] - given[0]).mean() for each in (got, expected)])

    def score(self, result):
        ours, floats = np.mean(self.errors, axis=0).tolist()
        result.further = {"restoring_error": ours, "reference_restoring_error": floats}
        result.judged_by = (ERROR.name,)

    def expected_loss(self, reference, evidence):
        return float(abs(evidence - reference).mean())


@pytest.fixture(autouse=True)
def with_the_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table, "TASKS", [Restoring, *table.TASKS])
    np.savez("data.npz", input0=X)


def linear(weights):
    g = Builder()
    return g.model(g("MatMul", g.input(["N", 16]), weights))


def sweep(folder, **gains):
    """Each row is faster than the last, and has `gain` times the float model's error."""
    rows = {name: finished_row(precision=name) for name in gains}
    path, info = export(linear(MIXING), Path("results/models/m"))
    inputs_for(info, path="data.npz")
    files = path, info.with_name("evaluation.json"), Path("reference.json"), Path("target.json")
    predict_reference(*files[:2], 1, files[2])
    write_result(files[3], {}, {"threads": 1, "cpu_flags": []})
    for speedup, (name, row) in enumerate(rows.items(), 1):
        onnx.save(linear(np.eye(16) + gains[name] * (MIXING - np.eye(16))), "row.onnx")
        artifact = Artifact("onnxruntime", Path("row.onnx"), 1)
        measure_accuracy(artifact, *files, 1, Path(row.path(paths.ACCURACY.output)))
        latency = {"status": "ok", "median_ms": 1 / speedup, "speedup": speedup, "size_mb": 1}
        write_result(Path(row.path(paths.LATENCY.output)), {"threads": 1}, latency)
    write_summary(collect(list(rows.values())), {}, Path(folder))


def test_its_metric_is_a_column_and_decides_the_answer():
    sweep("results", fp32=1, int8=1.005, w4a8=1.2, w1a1=3)
    error = abs(X @ MIXING - X).mean()
    with open(paths.SUMMARY, newline="") as file:
        rows = list(csv.DictReader(file))
    expected = pytest.approx([error * gain for gain in (1, 1.005, 1.2, 3)], 1e-4)
    assert [float(row["restoring_error"]) for row in rows] == expected
    assert list(bitsweep.load_results("results").restoring_error) == expected
    assert ["collapsed: restoring error" in row["notes"] for row in rows] == [0, 0, 0, 1]
    assert main(["report", "results"]) == 0
    page = Path("report/report.html").read_text().replace("&#39;", "'")
    assert "keeps its restoring error within 1% of the float model's is int8" in page
    figure = next(Path("report/figures").glob("*tradeoff*")).read_text()
    assert "restoring error (units) (lower is better)" in figure


def test_compare_watches_its_metric(capsys):
    sweep("before", fp32=1, int8=1.005)
    sweep("after", fp32=1, int8=1.2)
    assert main(["compare", "before", "after"]) == 1
    assert "restoring_error rose" in capsys.readouterr().out


@pytest.mark.parametrize(("limit", "bits"), [(0.001, 16), (0.05, 8), (5, 2)])
def test_the_mixed_search_keeps_a_limit_on_its_metric(limit, bits):
    path, info = export(linear(MIXING), Path("m"))
    inputs_for(info, "calibration", path="data.npz")
    write_result(Path("target.json"), {}, {"llvm": resolve("host"), "threads": 1, "cpu_flags": []})
    widths = [(16, 16), (8, 8), (2, 8)]
    precision = bundled("mixed-size", mixed={"aim": "size", "limit": limit, "widths": widths})
    outputs = Path("out.onnx"), Path("layers.csv"), Path("search.json")
    calibration = info.with_name("calibration.json")
    quantize_mixed(path, calibration, Path("target.json"), precision, None, *outputs)
    search = MixedSearch.read(outputs[2])
    assert search.metric == "restoring_error" and search.widths[search.chosen[0]][0] == bits
    got = np.concatenate([reference(onnx.load(outputs[0]), row[None])[0] for row in X])
    assert abs(got - X @ MIXING).mean() <= limit
