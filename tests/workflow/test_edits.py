"""After any edit, one run gives what a fresh folder gives, and leaves nothing to do."""

import json
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

from bitsweep.results.library import read_info
from helpers.graphs import Builder
from helpers.sweeps import QUICK, jobs, run, summary, sweep

ARGUMENTS = [*QUICK, "models=[net]", "precisions=[mine]", "passes=[mine]", "threads=1"]
RUN = "results/runs/net/host/mine/mine/b1"
FLOAT = "weights: null\nactivations: null"
INT8 = "weights: {bits: 8}\nactivations: {bits: 8}"
PETS = ["bird", "cat", "dog"]


class Project:
    def __init__(self, root, precision):
        self.root, self.folder = root, root / "project"
        self.write_model(0)
        self.write_images(0)
        self.write_labels(PETS)
        self.write_task("{name: classification}")
        self.write("precision/mine", precision)
        self.write("pass_list/mine", "base: O3")

    def write(self, name, text):
        (path := self.folder / f"config/{name}.yaml").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def write_model(self, seed):
        rng, g = np.random.default_rng(seed), Builder()
        x = g("Conv", g.input(["N", 3, 8, 8]), rng.normal(size=(16, 3, 4, 4)), strides=[4, 4])
        scores = g("MatMul", g("Flatten", g("Relu", x)), rng.normal(size=(64, 3)))
        onnx.save(g.model(scores), self.root / "net.onnx")

    def write_images(self, seed):
        (self.root / "images").mkdir(exist_ok=True)
        pictures = np.random.default_rng(seed).integers(0, 256, (40, 8, 8, 3), np.uint8)
        for index, pixels in enumerate(pictures):
            Image.fromarray(pixels).save(self.root / f"images/{index}.png")

    def write_labels(self, names):
        rows = "".join(f"{index}.png,{names[index % 3]}\n" for index in range(40))
        (self.root / "images/labels.csv").write_text(f"file,label\n{rows}")

    def write_classes(self, names):
        (self.root / "names.txt").write_text("\n".join(names))

    def write_task(self, task, preprocessing="{}"):
        files = f"source: {self.root}/net.onnx\ndata: {self.root}/images"
        self.write("model/net", f"{files}\ntask: {task}\npreprocessing: {preprocessing}")

    def state_classes(self, names, preprocessing="{}"):
        self.write_classes(names)
        self.write_task(f"{{name: classification, classes: {self.root}/names.txt}}", preprocessing)


def outcome(folder):
    library = read_info(folder / RUN / "model.so")
    accuracy = json.loads((folder / RUN / "accuracy.json").read_text())
    return {
        "library": library.model_dump(exclude={"code_digest"}),
        "source": json.loads((folder / RUN / "verify.json").read_text())["source_digest"],
        "accuracy": {key: value for key, value in accuracy.items() if key != "hardware"},
    }


def two_files(project):
    project.write_model(2)
    project.write_labels(["dog", "ant", "cat"])


def preprocessing(project):
    project.state_classes(["bird", "dog", "cat"], "{channel_order: bgr}")


def two_settings(project):
    project.write_classes(["cat", "bird", "dog"])
    project.write("pass_list/mine", "base: O2")


FILES = {
    "model": lambda project: project.write_model(1),
    "data": lambda project: project.write_images(1),
    "labels": lambda project: project.write_labels(["cat", "fox", "dog"]),
    "model and labels": two_files,
}
SETTINGS = {
    "task": lambda project: project.state_classes(["dog", "bird", "cat"]),
    "classes and preprocessing": preprocessing,
    "classes and pass list": two_settings,
    "pass list": lambda project: project.write("pass_list/mine", "base: O3\nremove: plan_memory"),
    "precision": lambda project: project.write("precision/mine", INT8),
}
ONLY_DESCRIBED = {"task", "classes and preprocessing"}


# A quantized row is compiled again for any new calibration, which would hide a stale task.
@pytest.mark.parametrize(
    ("edits", "precision"), [(FILES, INT8), (SETTINGS, FLOAT)], ids=["files", "settings"]
)
def test_one_run_after_an_edit_leaves_nothing_stale(tmp_path, edits, precision):
    project = Project(tmp_path, precision)
    sweep(project.folder, *ARGUMENTS)
    before = outcome(project.folder)
    for name, edit in edits.items():
        edit(project)
        redone = jobs(sweep(project.folder, *ARGUMENTS))
        if name in ONLY_DESCRIBED:
            assert redone["describe"] and not redone.keys() & {"export", "tune", "compile"}, name
        assert not jobs(run(project.folder, "bitsweep", "run", *ARGUMENTS, "--", "-n")), name
        shutil.copytree(project.folder / "config", tmp_path / name / "config")
        # Times never repeat, so the fresh folder takes none.
        sweep(tmp_path / name, *ARGUMENTS, "--", f"{RUN}/accuracy.json")
        after = outcome(project.folder)
        assert after == outcome(tmp_path / name), name
        assert after != before, f"the edit of the {name} shows nowhere"
        (row,) = summary(project.folder)
        assert float(row["score"]) == pytest.approx(after["accuracy"]["score"], 1e-4), name
        before = after
