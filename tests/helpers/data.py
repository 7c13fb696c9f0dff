"""Image folders and exported models for tests."""

from functools import partial

import numpy as np
import onnx
from PIL import Image

from bitsweep.data.inputs import Inputs
from bitsweep.data.settings import Split
from bitsweep.models import export as exporting
from bitsweep.models.settings import Model
from bitsweep.tasks.preprocess import draw_inputs, preprocess
from helpers.stored import write_result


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


def drawing(model, check=None, overrides=None):
    """By default from the model's own `data`, with its own `preprocessing`."""
    split = check or Split(name="check", path=model.data, count=4)
    stated = model.preprocessing.model_dump(exclude_unset=True) | (overrides or {})
    return partial(draw_inputs, split, stated)


def export_model(model, shapes, onnx_path, info_path, check=None, overrides=None):
    exporting.export_model(model, shapes, drawing(model, check, overrides), onnx_path, info_path)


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
