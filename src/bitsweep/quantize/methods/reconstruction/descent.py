"""Learns the rounding, the scales and the biases by gradient descent, until a deadline."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from bitsweep.quantize.methods.reconstruction.simulation import QuantizedSimulation

_CODE_RATE, _SCALE_RATE, _BIAS_RATE, _STEP_RATE = 0.3, 0.05, 0.1, 0.3
"""Adam's, each over the root of the number of steps."""
_WARMING = 0.05
_FEWEST_STEPS = 100


def descend(simulation: QuantizedSimulation, loss: Callable[[], Tensor], deadline: float) -> int:
    """Returns how many steps there was time for."""
    layers = simulation.layers.values()
    coded = [layer for layer in layers if layer.has_codes]
    for layer in coded:
        layer.loosen()
    groups = [
        (_CODE_RATE, [layer.codes for layer in coded]),
        (_SCALE_RATE, [layer.change for layer in layers if layer.has_scales]),
        (_BIAS_RATE, [layer.shift for layer in layers]),
        (_STEP_RATE, [step.change for step in simulation.steps.values()]),
    ]
    optimizer = torch.optim.Adam(
        [
            {"params": [x.requires_grad_() for x in tensors], "rate": rate}
            for rate, tensors in groups
        ],
        betas=(0.9, 0.99),
        # The gradients of a mean over many values are far below the usual bound.
        eps=1e-12,
        fused=True,
    )
    started, count = time.monotonic(), 0
    while (now := time.monotonic()) + (now - started) / max(count, 1) < deadline:
        if not (error := loss()).requires_grad or not error.isfinite():
            break
        error.backward()
        progress, count = (time.monotonic() - started) / (deadline - started), count + 1
        shape = min(progress / _WARMING, 1) * max(1 - progress, 0)
        rate = shape / math.sqrt(max(count / progress, _FEWEST_STEPS))
        for group in optimizer.param_groups:
            group["lr"] = group["rate"] * rate
        optimizer.step()
        optimizer.zero_grad()
        for layer in coded:
            layer.keep_on_grid()
    return count
