"""Image folders and exported models for tests."""

import numpy as np
import onnx
from PIL import Image

from bitsweep.datasets.inputs import Inputs
from bitsweep.datasets.preprocess import preprocess
from bitsweep.files import write_result
from bitsweep.models.export import export_model
from bitsweep.settings import Model, Split


def write_image(path, seed=0, size=(40, 30), colour=None):
    """Smooth, and different for every seed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(seed).integers(0, 256, (2, 3, 3), np.uint8)
    image = Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)
    (Image.new("RGB", size, colour) if colour else image).save(path, format="PNG")
    return path


def write_listed(folder, labels):
    for index in range(len(labels)):
        write_image(folder / f"image{index}.JPEG", index)
    lines = [f"image{index}.JPEG {label}\n" for index, label in enumerate(labels)]
    (folder / "val.txt").write_text("".join(lines))
    return folder


def export(model, folder, shapes=None):
    """Returns the paths of the normal form and of its description."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "source.onnx")
    paths = folder / "model.onnx", folder / "model.json"
    export_model(Model(source=str(folder / "source.onnx")), shapes or {}, *paths)
    return paths


def describe(folder, outputs=1000, shape=(3, 8, 8), dtype="float32", tokenizer=None, **facts):
    """The description of a model with one input and one output, without the model."""
    model = {
        "inputs": [{"name": "x", "dtype": dtype, "shape": (1, *shape)}],
        "outputs": [{"name": "y", "dtype": "float32", "shape": (1, outputs)}],
        "fixed_batch": None,
    }
    write_result(folder / "model.json", {}, {"model": model | facts, "tokenizer": tokenizer})
    return folder / "model.json"


def inputs_for(info_path, name="evaluation", path=None, overrides=None, **settings):
    out = info_path.with_name(f"{name}.json")
    split = Split(name=name, path=path and str(path), **settings)
    preprocess(info_path, split, overrides or {}, out)
    return Inputs.read(out)
