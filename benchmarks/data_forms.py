"""Scores one library on the same images in every form, and at 1,000 and 10,000 images for memory.

python benchmarks/data_forms.py RUN_FOLDER VALIDATION_FOLDER
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from bitsweep.data.images.readers import read_dataset
from bitsweep.data.settings import Split
from bitsweep.measure.accuracy import measure_accuracy
from bitsweep.measure.artifact import Artifact
from bitsweep.results.accuracy import Accuracy, Reference
from bitsweep.runtimes.runner import without_compiler
from bitsweep.targets.hardware import physical_cores
from bitsweep.tasks.preprocess import preprocess

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

_IN_EACH_FORM = 200


def score(run: Path, path: str, count: int) -> str:
    """The accuracy step alone, without the float model's answers."""
    results, (model, target) = run.parents[5], run.parts[-5:-3]
    with tempfile.TemporaryDirectory() as folder:
        inputs, reference, result = (Path(folder, name) for name in "abc")
        preprocess(
            results / f"models/{model}/model.json",
            Split(name="evaluation", path=path, count=count),
            {},
            inputs,
        )
        Reference(settings={}, top1_classes=[0] * count).write(reference)
        artifact, float_path = (
            Artifact("tvm", run / "model.so", 1),
            results / f"models/{model}/model.onnx",
        )
        measure_accuracy(
            artifact,
            float_path,
            inputs,
            reference,
            results / f"targets/{target}.json",
            physical_cores(),
            result,
        )
        scores = Accuracy.read(result).model_dump()
    peak = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line
    )
    return (
        f"top-1 {scores['top1']:.2f} on {scores['images']} images; peak "
        f"{int(peak.split()[1]) / 1000:.0f} MB"
    )


def main(run: Path, source: str) -> None:
    from helpers.forms import FORMS

    images = [(Path(each.path), each.label) for each in read_dataset(source).entries]
    with tempfile.TemporaryDirectory() as folder:
        for index, (name, write) in enumerate(FORMS.items()):
            path = write(Path(folder, str(index)), images[: 2 * _IN_EACH_FORM])
            print(f"{name}: {score(run, str(path), _IN_EACH_FORM).partition(';')[0]}", flush=True)
        many = []
        for number in range(10_000):
            original, label = images[number % len(images)]
            many.append((link := Path(folder, f"ILSVRC2012_val_{number + 4:08}.JPEG"), label))
            link.symlink_to(original)
        for count in (1000, 10_000):
            path = FORMS["parquet"](Path(folder, f"first{count}"), many[:count])
            subprocess.run([sys.executable, __file__, run, path, str(count)], check=True)


if __name__ == "__main__":
    without_compiler()
    if len(sys.argv) > 3:
        print(score(Path(sys.argv[1]).resolve(), sys.argv[2], int(sys.argv[3])))
    else:
        main(Path(sys.argv[1]).resolve(), str(Path(sys.argv[2]).resolve()))
