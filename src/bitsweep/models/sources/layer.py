"""A single layer as a model, with seeded random weights."""

import torch

from bitsweep.models.settings import Layer

_ACTIVATIONS = {
    "none": torch.nn.Identity,
    "relu": torch.nn.ReLU,
    "relu6": torch.nn.ReLU6,
    "silu": torch.nn.SiLU,
    "hard_swish": torch.nn.Hardswish,
    "gelu": torch.nn.GELU,
}


def create_layer(layer: Layer) -> torch.nn.Module:
    shape = layer.input[0], layer.outputs, layer.kernel, layer.stride, layer.padding
    convolution = torch.nn.Conv2d(*shape, layer.dilation, layer.groups, layer.bias)
    return torch.nn.Sequential(convolution, _ACTIVATIONS[layer.activation]())
