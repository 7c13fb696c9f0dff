"""Checks a finished sweep of timm models from outside: against torch, and without bitsweep.

    python benchmarks/audit.py models=[resnet18,resnet50] dataset.path=FOLDER

Takes the overrides that the sweep was run with, in the folder that it was run in. The images are
prepared again, by timm's own transform, and kept in a temporary file of 0.6 MB an image.
"""

from __future__ import annotations

import itertools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

from bitsweep.results.accuracy import Accuracy
from bitsweep.sweep.config.resolve import resolve_sweep
from bitsweep.sweep.rows import Row
from bitsweep.sweep.workflow import paths

_INSTRUCTIONS = re.compile(r"\t(vpdpbusd|vpdpwssd|vpmaddubsw|vpmaddwd) ")


def prepare(timm_name: str, files: list[str], images_path: Path) -> np.ndarray:
    """Save the inputs, and return torch's answers."""
    module = timm.create_model(timm_name, pretrained=True).eval().requires_grad_(False)
    data = timm.data.resolve_model_data_config(module)
    transform = timm.data.create_transform(**data)
    shape = (len(files), *data["input_size"])
    images = np.lib.format.open_memmap(images_path, "w+", np.float32, shape)
    answers = []
    for index, file in enumerate(files):
        images[index] = transform(Image.open(file).convert("RGB"))
        answers.append(module(torch.from_numpy(images[index : index + 1])).argmax().item())
    images.flush()
    return np.array(answers)


def audit(timm_name: str, rows: list[Row], threads: int, scratch: Path) -> None:
    results = [Accuracy.read(Path(row.path(paths.ACCURACY.output))).model_dump() for row in rows]
    images, labels = scratch / "images.npy", scratch / "labels.npy"
    np.save(labels, results[0]["labels"])
    torch_answers = prepare(timm_name, results[0]["scored"], images)
    for row, result in zip(rows, results, strict=True):
        library = Path(row.artifact_file()).resolve()
        command = [
            sys.executable,
            Path(__file__).with_name("standalone.py"),
            library,
            images,
            labels,
        ]
        alone = subprocess.check_output(
            command, env={**os.environ, "TVM_NUM_THREADS": str(threads)}
        )
        code = subprocess.check_output(["objdump", "-d", library], text=True)
        agreement = 100 * (np.array(result["predictions"])[:, 0] == torch_answers).mean()
        size = library.stat().st_size / Path(row.path(paths.EXPORT.output)).stat().st_size
        figures = (f"{value:.2f}" for value in (result["top1"], float(alone), agreement, size))
        found = ", ".join(sorted(set(_INSTRUCTIONS.findall(code))))
        print(
            f"| {' | '.join([row.model, row.precision, row.passes, *figures, found])} |", flush=True
        )


def main() -> None:
    sweep = resolve_sweep([*sys.argv[1:], "targets=[host]", "batches=[1]", "baselines=[]"])
    print("| model | precision | passes | top-1 | alone | agrees with torch | size ratio | holds |")
    print("| --- | --- | --- | ---: | ---: | ---: | ---: | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        for name, rows in itertools.groupby(sweep.rows(), lambda row: row.model):
            timm_name = sweep.model(name).source.removeprefix("timm:")
            audit(timm_name, list(rows), sweep.threads, Path(scratch))


if __name__ == "__main__":
    main()
