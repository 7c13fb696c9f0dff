"""From a model and its data to the answer. Altered ONNX files stand for the libraries."""

from pathlib import Path

import numpy as np
import onnx

from bitsweep.data.settings import Split
from bitsweep.measure.accuracy import measure_accuracy
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.reference import predict_reference
from bitsweep.models.export import check_export
from bitsweep.models.settings import Model
from bitsweep.report.answer import answer
from bitsweep.report.groups import grouped, merged
from bitsweep.report.history import read_summary
from bitsweep.report.summary import collect, write_summary
from bitsweep.results.task import StatedTask
from bitsweep.sweep.workflow import paths
from bitsweep.tasks.preprocess import preprocess
from bitsweep.tasks.settings import Limits
from helpers.data import drawing, export
from helpers.graphs import Builder
from helpers.rows import finished_row
from helpers.stored import write_result

X = np.random.default_rng(0).normal(size=(200, 8)).astype(np.float32)
EYE, NOISE = np.eye(8), np.random.default_rng(1).normal(size=(8, 8)) / 8**0.5


def arrays(**named):
    np.savez("data.npz", **{"input0": X, **named})
    return "data.npz"


def linear(weights, bias=0.0, ending=lambda g, y: [y]):
    g = Builder()
    return g.model(*ending(g, g("Add", g("MatMul", g.input(["N", 8]), weights), bias)))


def swept(exact, data=None, task=None, **narrow):
    """Each of the `narrow` models is faster than the one before. Gives the rows and the answer."""
    path, info = export(exact, Path("results/models/m"))
    split = Split(name="evaluation", path=data and str(data))
    preprocess(info, split, {}, info.with_name("evaluation.json"), task and StatedTask(name=task))
    files = path, info.with_name("evaluation.json"), Path("reference.json"), Path("target.json")
    predict_reference(*files[:2], 1, files[2])
    write_result(files[3], {}, {"threads": 1, "cpu_flags": []})
    models, exported = {"fp32": exact, **narrow}, {each: each.read_bytes() for each in (path, info)}
    rows = [finished_row(precision=name) for name in models]
    for each, content in exported.items():
        each.write_bytes(content)
    source = Model(source=str(path.with_name("source.onnx")))
    checked = Path(rows[0].path(paths.CHECK_EXPORT.output))
    check_export(source, drawing(source, None, None), path, info, checked)
    for speedup, (row, model) in enumerate(zip(rows, models.values(), strict=True), 1):
        onnx.save(model, "row.onnx")
        artifact = Artifact("onnxruntime", Path("row.onnx"), 1)
        measure_accuracy(artifact, *files, 1, Path(row.path(paths.ACCURACY.output)))
        latency = {"status": "ok", "median_ms": 1 / speedup, "speedup": speedup, "size_mb": 1}
        write_result(Path(row.path(paths.LATENCY.output)), {"threads": 1}, latency)
    write_summary(collect(rows), {}, Path("results"))
    (group,) = grouped(merged([read_summary(Path("results"))]))
    return {line.precision: line for line in group.rows}, answer(group, Limits())


def decibels(got, want):
    return 10 * np.log10(np.sum(want**2) / np.sum((got - want) ** 2))


def winner(g, scores):
    return g("ArgMax", scores, axis=1, keepdims=0)
