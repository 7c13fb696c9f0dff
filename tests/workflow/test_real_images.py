"""A pretrained ResNet-18 on real images, against torch. Needs IMAGENET_DIR and the model hub."""

import numpy as np
import onnx
import timm
import torch
from PIL import Image

from bitsweep.models.settings import Model
from helpers.compiling import Compiled
from helpers.data import export_model, inputs_for
from helpers.precisions import bundled, quantize

NAME = "resnet18.a1_in1k"
IMAGES, BATCH = 96, 8


def test_fp32_answers_as_torch_does_and_integers_nearly_so(tmp_path, imagenet):
    path, info = tmp_path / "model.onnx", tmp_path / "model.json"
    export_model(Model(source=f"timm:{NAME}"), {}, path, info)
    scored = inputs_for(info, "evaluation", imagenet, count=IMAGES, pooled=True)
    calibrating = inputs_for(info, "calibration", imagenet, count=32, pooled=True)
    integer, narrow = (quantize(path, calibrating, bundled(name)) for name in ("int8", "w4a8"))

    def answers(model):
        run = Compiled(model, batch=BATCH).once
        return np.concatenate(
            [run(*arrays)[:count].argmax(1) for arrays, count in scored.batches(BATCH)]
        )

    module = timm.create_model(NAME, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    with torch.no_grad():
        images = (transform(Image.open(name).convert("RGB"))[None] for name in scored.names)
        expected = np.array([module(image).argmax().item() for image in images])

    assert (answers(onnx.load(path)) == expected).mean() >= 0.995
    assert (answers(integer) == expected).mean() >= 0.92
    assert (answers(narrow) == expected).mean() >= 0.83
    assert (expected == scored.labels).mean() > 0.6
