"""Models of timm and torchvision with seeded weights, written by either of torch's exporters."""

import logging
import warnings

import timm
import torch
import torchvision
from torch import nn
from torchvision.models.detection.ssd import SSD

from bitsweep.models.torch_export import Flattened
from bitsweep.support.files import atomically


class _DetectionHeads(nn.Module):
    """Each anchor's box offsets and class scores."""

    def __init__(self, detector):
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, images):
        return dict(self.head(list(self.backbone(images).values())))


def create(name, **arguments):
    library, _, architecture = name.partition(":")
    if library == "timm":
        return timm.create_model(architecture, **arguments)
    module = torchvision.models.get_model(architecture, **arguments)
    return _DetectionHeads(module) if isinstance(module, SSD) else module


def _images(count, size):
    """Noise with detail at every scale, as photographs have."""
    layers = (torch.randn(count, 3, cells, cells) for cells in (1, 3, 9, 27))
    return sum(nn.functional.interpolate(each, size, mode="bilinear") for each in layers) * 0.7


@torch.no_grad()
def seed_weights(module, size):
    """As initialised, many models zero a norm or a layer scale, which hides a whole branch."""
    torch.manual_seed(0)
    for layer in module.modules():
        for name, values in layer.named_parameters(recurse=False):
            if name == "weight" and values.ndim > 1:
                values.normal_(0, ((2 if values.ndim > 2 else 1) / values[0].numel()) ** 0.5)
            elif name in ("weight", "scale", "temperature") or name.startswith("gamma"):
                values.uniform_(0.25, 0.75)
            else:
                values.uniform_(-0.1, 0.3)
    module.eval()
    for layer in module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.momentum = None
            layer.train()
    module(_images(16, size))
    module.eval()
    for output in Flattened(module)(_images(2, size)):
        if not 1e-3 * output.std() < (output[0] - output[1]).std() < 1e3:
            raise ValueError("With these weights, an output is huge or ignores the input.")
    return module


def export(module, size, dynamo, path):
    """The older exporter leaves the batch open, which makes it write the most shape arithmetic."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    options = {"external_data": False} if dynamo else {"dynamic_axes": {"input": {0: "batch"}}}
    with warnings.catch_warnings(), torch.no_grad(), atomically(path) as partial:
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Flattened(module).eval(),
            (_images(1, size),),
            str(partial),
            input_names=["input"],
            dynamo=dynamo,
            verbose=False,
            **options,
        )
