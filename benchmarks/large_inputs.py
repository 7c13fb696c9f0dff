"""Time and peak memory on large data: a long text, and the largest and thinnest images.

python benchmarks/large_inputs.py [--model hf:distilbert/distilgpt2] [--megabytes 1000] [TEXT]

Each case draws its inputs and scores them with the float model, in a new process that may take
4 GB. The long text repeats TEXT. It fails if that text takes 1 GB more than a short one, or if an
image is not read or refused, as its size demands, within 10 s.
"""

from __future__ import annotations

import argparse
import re
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from common import export_checked, print_row
from PIL import Image

from bitsweep import data as datasets
from bitsweep.data.settings import Split
from bitsweep.measure.accuracy import measure_accuracy
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.reference import predict_reference
from bitsweep.models.settings import Model
from bitsweep.results.accuracy import Accuracy
from bitsweep.results.target import ProbedTarget
from bitsweep.support.errors import BitsweepError
from bitsweep.tasks.preprocess import preprocess

WINDOWS, CAP_BYTES, MOST_EXTRA_MB, MOST_SECONDS = 8, 4 * 10**9, 1000, 10
IMAGES = {
    "640x480.jpg": True,
    "12000x1.png": True,
    "1x100000.png": True,
    "16320x12240.jpg": True,
    "16320x12240.png": True,
    "20000x20000.png": False,
}
"""Whether each is within the limits."""
RELU = """<ir_version: 10, opset_import: ["": 21]>
relu (float[1, 3, 224, 224] x) => (float[1, 3, 224, 224] y) { y = Relu(x) }"""


class Cost(NamedTuple):
    scored: int
    seconds: float
    megabytes: float


def apart(function: Any, *arguments: object) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def score(folder: Path, data: Path) -> Cost:
    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    model, info = folder / "model.onnx", folder / "model.json"
    inputs, reference, target, result = (folder / f"{name}.json" for name in "abcd")
    ProbedTarget().write(target)
    started, scored = time.monotonic(), 0
    try:
        preprocess(info, Split(name="evaluation", path=str(data), count=WINDOWS), {}, inputs)
    except BitsweepError as error:
        if "The limit is" not in str(error):
            raise
    else:
        predict_reference(model, inputs, 1, reference)
        artifact = Artifact("onnxruntime", model, 1)
        measure_accuracy(artifact, model, inputs, reference, target, 1, result)
        scored = Accuracy.read(result).images
    # Unlike ru_maxrss, this does not carry over from the parent.
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return Cost(scored, time.monotonic() - started, int(peak) * 1024 / 1e6)


def export(source: str, folder: Path) -> None:
    apart(export_checked, Model(source=source), {}, folder / "model.onnx", folder / "model.json")


def text_faults(folder: Path, model: str, text: bytes, megabytes: int) -> list[str]:
    export(model, folder)
    costs = []
    for size in (10**5, megabytes * 10**6):
        with (folder / "text.txt").open("wb") as file:
            while file.tell() < size:
                file.write(text[:size].rpartition(b" ")[0])
        costs.append(apart(score, folder, folder / "text.txt"))
        print_row(f"{size / 1e6:g} MB of text", *costs[-1])
    is_level = costs[1].megabytes - costs[0].megabytes < MOST_EXTRA_MB
    return [] if is_level and costs[1].scored == WINDOWS else ["the long text"]


def image_faults(folder: Path) -> list[str]:
    onnx.save(onnx.parser.parse_model(RELU), folder / "relu.onnx")
    export(str(folder / "relu.onnx"), folder)
    faults = []
    for name, is_allowed in IMAGES.items():
        size = tuple(map(int, Path(name).stem.split("x")))
        image = Image.linear_gradient("L").resize(size, Image.Resampling.NEAREST)
        image.convert("RGB").save(folder / name, compress_level=1)
        cost = apart(score, folder, folder / name)
        print_row(name, *cost)
        if cost.scored != is_allowed or cost.seconds > MOST_SECONDS:
            faults.append(name)
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    bundled = Path(datasets.__file__).with_name("prose.txt")
    parser.add_argument("text", nargs="?", type=Path, default=bundled)
    parser.add_argument("--model", default="hf:distilbert/distilgpt2")
    parser.add_argument("--megabytes", type=int, default=1000)
    options = parser.parse_args()
    print_row("data", "inputs scored", "seconds", "peak MB")
    print_row(*["---"] * 4)
    with tempfile.TemporaryDirectory() as name:
        faults = text_faults(
            Path(name), options.model, options.text.read_bytes(), options.megabytes
        )
        faults += image_faults(Path(name))
    if faults:
        raise SystemExit(f"Too slow, too large or wrongly refused: {', '.join(faults)}.")


if __name__ == "__main__":
    main()
