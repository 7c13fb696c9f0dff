"""The manual's task of a user drives the table, the mixed search and the report."""

import numpy as np
import onnx
import onnxruntime
import pytest

from bitsweep.sweep.config.config_files import bundle_root
from helpers.docs import write_example_files
from helpers.graphs import Builder
from helpers.sweeps import QUICK, jobs, run, summary, sweep

AXES = [*QUICK, "calibration.count=30", "models=[regressor]", "passes=[O3]"]


def write_project(folder):
    """Every label is 0.002 from the float model's answer."""
    write_example_files(bundle_root() / "docs/tasks.md", folder)
    rng, g = np.random.default_rng(0), Builder()
    x = g.input(["N", 32])
    for width in (32, 32, 4):
        x = g("Tanh", g("MatMul", x, rng.normal(size=(32, width)) / 4))
    onnx.save(g.model(x), folder / "my_model.onnx")
    samples = rng.normal(size=(300, 32)).astype(np.float32)
    (outputs,) = onnxruntime.InferenceSession(folder / "my_model.onnx").run(
        None, {"input0": samples}
    )
    np.savez(folder / "samples.npz", input0=samples, label=outputs + 0.002)


def test_the_manuals_task(tmp_path):
    write_project(tmp_path)
    code = tmp_path / "rmse.py"
    right = code.read_text()
    code.write_text(right.replace("def value(self, ", "def value(self, one_too_many, "))
    mistaken = run(tmp_path, "bitsweep", "run", *AXES, "precisions=[fp32,int8,mixed]")
    assert mistaken.returncode and "missing 1 required" in summary(tmp_path)[0]["reason"]
    assert not {"quantize", "quantize_mixed", "compile"} & jobs(mistaken).keys()

    code.write_text(right)
    printed = sweep(tmp_path, *AXES, "precisions=[fp32,int8,mixed]").stdout
    rows = {row["precision"]: row for row in summary(tmp_path)}
    assert {row["metric"] for row in rows.values()} == {"rmse"}
    assert float(rows["fp32"]["score"]) == pytest.approx(0.002, rel=1e-3)
    assert float(rows["mixed"]["score_change"]) <= 0.01 < float(rows["int8"]["score_change_low"])
    limit = "keeps its rmse within 0.01 of the float model"
    assert limit in printed and limit in (tmp_path / "results/report.html").read_text()

    code.write_text(right.replace("np.sqrt", "2 * np.sqrt"))
    assert "compile" not in jobs(sweep(tmp_path, *AXES, "precisions=[fp32]"))
    assert float(summary(tmp_path)[0]["score"]) == pytest.approx(0.004, rel=1e-3)
