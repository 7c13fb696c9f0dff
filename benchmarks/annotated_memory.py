"""The peak memory of scoring a detector on 500 and on 5,000 images in COCO's form.

python benchmarks/annotated_memory.py RUN_FOLDER INSTANCES_JSON IMAGE_FOLDER

The given images are repeated under new names, each with its annotations.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bitsweep.data.inputs import Inputs
from bitsweep.data.settings import Split
from bitsweep.measure.accuracy import measure_accuracy
from bitsweep.measure.artifact import Artifact
from bitsweep.results.accuracy import Accuracy, Reference
from bitsweep.runtimes.runner import without_compiler
from bitsweep.targets.hardware import physical_cores
from bitsweep.tasks.preprocess import preprocess


def write_repeated(document: dict, images: Path, count: int, folder: Path) -> Path:
    listed, boxes = [], []
    for number in range(count):
        image = document["images"][number % len(document["images"])]
        (folder / f"{number}.jpg").symlink_to(images / image["file_name"])
        listed.append(image | {"id": number, "file_name": f"{number}.jpg"})
        own = (each for each in document["annotations"] if each["image_id"] == image["id"])
        boxes += [each | {"image_id": number} for each in own]
    file = folder / "instances.json"
    file.write_text(json.dumps(document | {"images": listed, "annotations": boxes}))
    return file


def score(run: Path, file: Path) -> None:
    """The steps that read the data set, in one process."""
    results, (name, target) = run.parents[5], run.parts[-5:-3]
    model = results / "models" / name
    earlier = Inputs.read(results / "data" / name / "evaluation.json")
    inputs, reference, result = (file.with_name(each) for each in "abc")
    split, how = Split(name="evaluation", path=str(file)), earlier.preprocessing.model_dump()
    preprocess(model / "model.json", split, how, inputs, earlier.model.task)
    Reference(settings={}, top1_classes=[]).write(reference)
    library, probed = Artifact("tvm", run / "model.so", 1), results / f"targets/{target}.json"
    floats = model / "model.onnx"
    measure_accuracy(library, floats, inputs, reference, probed, physical_cores(), result)
    scores, status = Accuracy.read(result), Path("/proc/self/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0])
    print(f"mAP {scores.score:.1f} on {scores.images} images; peak {peak / 1000:.0f} MB")


def main(run: Path, file: Path, images: Path | None = None) -> None:
    if not images:
        score(run, file)
        return
    for count in (500, 5000):
        with tempfile.TemporaryDirectory() as folder:
            repeated = write_repeated(json.loads(file.read_text()), images, count, Path(folder))
            subprocess.run([sys.executable, __file__, run, repeated], check=True)


if __name__ == "__main__":
    without_compiler()
    main(*(Path(each).resolve() for each in sys.argv[1:]))
