"""The tutorial's last steps, on a small model, with bitsweep installed from a wheel."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

from bitsweep.sweep.config.config_files import bundle_root
from helpers.data import write_image, write_listed
from helpers.docs import blocks
from helpers.graphs import Builder, reference
from helpers.sweeps import QUICK

TUTORIAL = bundle_root() / "docs/tutorial.md"
AGAIN = """
import bitsweep, sys
rows = bitsweep.run(
    models=["my_model.onnx"], precisions=["int8"], baselines=[], dataset={"path": "val"},
    latency={"rounds": 2, "seconds": 0.02}, calibration={"count": 2},
    report={"accuracy_limit": 0.5},
)
print(bitsweep.__file__, rows.status.tolist(), file=sys.stderr)
"""


def test_a_quiet_sweep_ends_in_a_python_call_and_a_c_program(tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    x = g("Conv", g.input([1, 3, 224, 224]), rng.normal(size=(16, 3, 1, 1)), strides=[56, 56])
    model = g.model(g("MatMul", g("Flatten", g("Relu", x)), rng.normal(size=(256, 1000))))
    onnx.save(model, tmp_path / "my_model.onnx")
    write_listed(tmp_path / "val", range(20))
    write_image(tmp_path / "val/ILSVRC2012_val_00000657.JPEG", 657)
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    subprocess.run([*pip, bundle_root()], check=True)
    path = os.pathsep.join(
        [str(site / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    )

    def shell(command):
        variables = os.environ | {"PYTHONPATH": str(site), "PATH": path}
        options = {"cwd": tmp_path, "env": variables, "capture_output": True, "text": True}
        done = subprocess.run(["bash", "-ec", command], check=False, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    settings = "models=[my_model.onnx] precisions=[int8] dataset.path=val report.accuracy_limit=0.5"
    swept = shell(f"TVM_USE_RUNTIME_LIB=1 bitsweep run {' '.join(QUICK)} {settings}")
    assert len((swept.stdout + swept.stderr).splitlines()) <= 30 and "jobid" not in swept.stderr
    assert "rule compile:" in (tmp_path / "results/logs/snakemake.log").read_text()
    assert "  bitsweep export results/runs/my_model/host/int8/O3/b1 -o exported\n" in swept.stdout
    (tmp_path / "again.py").write_text(AGAIN)
    assert shell("python again.py").stderr.endswith(f"{site}/bitsweep/__init__.py ['ok']\n")

    for text in blocks(TUTORIAL, "python", "c"):
        (tmp_path / text.split()[1]).write_text(text)
    commands = blocks(TUTORIAL, "sh")
    first = next(index for index, text in enumerate(commands) if "classify.py" in text)
    from_python, checked, from_c = (shell(each).stdout for each in commands[first:])
    image = np.fromfile(tmp_path / "image.bin", np.float32).reshape(1, 3, 224, 224)
    (scores,) = reference(onnx.load(tmp_path / "results/models/my_model/int8/model.onnx"), image)
    assert from_python == from_c == f"class {scores.argmax()}\n" and "passed" in checked
    facts = json.loads((tmp_path / "exported/model.json").read_text())
    assert facts["preprocessing"]["crop"] == 0.875 and facts["measured"]["speedup"] > 0
