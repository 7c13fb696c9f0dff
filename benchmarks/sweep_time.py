"""Times whole sweeps, each from an empty folder, against an earlier checkout of bitsweep.

    python benchmarks/sweep_time.py DATA --before CHECKOUT [--cases resnet50,minilm]

DATA holds imagenet-val/ and imagenet-train/ (images), sst2/dev.tsv, coco-yolo/,
onnx/yolox_nano.onnx, and wikitext2/score.txt and calibrate.txt. Run it twice if any weights are
still to be downloaded. The sweeps' folders are kept under ./sweep-time.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from common import print_row

FOLDER = Path("sweep-time").resolve()
RESNET_IMAGES = 300
SPEECH_SAMPLES = 3 * 16_000
YOLOX_PREPROCESSING = {
    "crop_mode": "letterbox",
    "pad_value": 114,
    "pad_position": "corner",
    "channel_order": "bgr",
    "pixel_range": 255,
    "mean": [0, 0, 0],
    "std": [1, 1, 1],
}


@dataclass(frozen=True)
class Case:
    """`model` is the file of the model called `own`. `ready` is made before the clock starts.

    With a `goal`, only that file is made. `edits` are overrides for the finished sweep.
    """

    overrides: Sequence[str]
    model: dict[str, object] | None = None
    ready: str | None = None
    goal: str | None = None
    edits: Sequence[Sequence[str]] = ()
    prepare: Callable[[Path], None] | None = None


def write_wav2vec2(folder: Path) -> None:
    """Its input is seeded noise, which takes as long as speech does."""
    import torch
    import transformers

    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval()
    clips = np.random.default_rng(0).standard_normal((24, SPEECH_SAMPLES), np.float32)
    example = torch.from_numpy(clips[:1])
    torch.onnx.export(model, (example,), folder / "wav2vec2.onnx", external_data=False)
    np.savez(folder / "clips.npz", input_values=clips)


def cases(data: Path) -> dict[str, Case]:
    images = [f"dataset.path={data}/imagenet-val", f"calibration.path={data}/imagenet-train"]
    texts = [f"dataset.path={data}/wikitext2/score.txt"]
    texts += [f"calibration.path={data}/wikitext2/calibrate.txt"]
    own, coco = ["models=[own]"], f"{data}/coco-yolo"
    exported, quantized = "results/models/own/model.onnx", "results/models/own/int8/model.onnx"
    yolox = {"source": f"{data}/onnx/yolox_nano.onnx", "data": coco}
    yolox_task = {"name": "detection", "head": "yolox"}
    return {
        "resnet50": Case(
            ["models=[resnet50]", *images, f"dataset.limit={RESNET_IMAGES}"],
            edits=[[], ["batches=[1,4]"], ["passes=[O3,no-winograd]"]],
        ),
        "minilm": Case(
            own,
            {"source": "hf:sentence-transformers/all-MiniLM-L6-v2", "data": f"{data}/sst2/dev.tsv"},
        ),
        "yolox": Case(
            [*own, "precisions=[fp32,int8,w4a8]"],
            {**yolox, "task": yolox_task, "preprocessing": YOLOX_PREPROCESSING},
        ),
        "default": Case([f"dataset.path={data}/imagenet-val"]),
        "detr": Case(
            own, {"source": "hf:facebook/detr-resnet-50", "data": coco}, exported, quantized
        ),
        "wav2vec2": Case(
            own,
            {"source": "wav2vec2.onnx", "data": "clips.npz"},
            exported,
            quantized,
            prepare=write_wav2vec2,
        ),
        "smollm2": Case(
            ["models=[smollm2-135m]", "precisions=[w4g32a8]", *texts],
            goal="results/runs/smollm2-135m/host/w4g32a8/O3/b1/verify.json",
        ),
    }


def timed(command: Sequence[str], folder: Path, checkout: Path | None = None) -> float:
    source = {"PYTHONPATH": str(checkout / "src")} if checkout else {}
    started = time.perf_counter()
    with (folder / "output.txt").open("a") as output:
        status = subprocess.call(
            [sys.executable, *command],
            cwd=folder,
            env=os.environ | source,
            stdout=output,
            stderr=output,
        )
    if status:
        raise SystemExit(f"It failed: see {output.name}")
    return time.perf_counter() - started


def sweep(overrides: Sequence[str], goal: str | None, folder: Path, checkout: Path | None) -> float:
    files = ["--", goal] if goal else []
    return timed(["-m", "bitsweep", "run", *overrides, *files], folder, checkout)


def from_empty(case: Case, folder: Path, checkout: Path | None) -> float:
    shutil.rmtree(folder, ignore_errors=True)
    (models := folder / "config/model").mkdir(parents=True)
    if case.model:
        (models / "own.yaml").write_text(json.dumps(case.model))
    if case.prepare:
        case.prepare(folder)
    if case.ready:
        sweep(case.overrides, case.ready, folder, checkout)
    return sweep(case.overrides, case.goal, folder, checkout)


def plain_script(data: Path) -> None:
    """ResNet-50 as a user would do it by hand: export, quantize, and score both files."""
    import onnxruntime
    import timm
    import torch
    from onnxruntime import quantization
    from PIL import Image

    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def feed(path: Path) -> dict[str, np.ndarray]:
        return {"image": transform(Image.open(path).convert("RGB"))[None].numpy()}

    class Calibration(quantization.CalibrationDataReader):
        feeds = map(feed, sorted((data / "imagenet-train").glob("*.JPEG"))[:128])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    example = (torch.zeros(1, 3, 224, 224),)
    torch.onnx.export(model, example, "fp32.onnx", input_names=["image"], external_data=False)
    quantization.quant_pre_process("fp32.onnx", "prepared.onnx", skip_symbolic_shape=True)
    quantization.quantize_static("prepared.onnx", "int8.onnx", Calibration(), per_channel=True)
    listed = (data / "imagenet-val/val.txt").read_text().splitlines()[:RESNET_IMAGES]
    labelled = [
        (feed(data / "imagenet-val" / name), int(label)) for name, label in map(str.split, listed)
    ]
    for file in ("fp32.onnx", "int8.onnx"):
        session = onnxruntime.InferenceSession(file)
        hits = [session.run(None, inputs)[0].argmax() == label for inputs, label in labelled]
        print(file, 100 * np.mean(hits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--before", type=lambda text: Path(text).resolve(), metavar="CHECKOUT")
    parser.add_argument("--cases", type=lambda text: text.split(","))
    parser.add_argument("--plain", action="store_true", help="only be the plain script")
    options = parser.parse_args()
    if options.plain:
        plain_script(options.data)
        return
    known = cases(options.data)
    print_row("case", "seconds", "before", "share")
    print_row(*["---"] * 4)
    for name in options.cases or known:
        case, folder = known[name], FOLDER / name
        seconds = from_empty(case, folder, None)
        # The earlier code takes minutes to quantize these.
        if options.before and not case.ready:
            before = from_empty(case, FOLDER / f"{name}-before", options.before)
            print_row(name, seconds, before, seconds / before)
        else:
            print_row(name, seconds, "", "")
        if name == "resnet50":
            plain = timed([os.path.abspath(__file__), str(options.data), "--plain"], folder)
            print_row("the plain script", plain, "", plain / seconds)
        for edit in case.edits:
            again = sweep([*case.overrides, *edit], None, folder, None)
            print_row(" ".join([name, "again", *edit]), again, "", again / seconds)


if __name__ == "__main__":
    main()
