"""How far a block's outputs are from the float model's, by what that does to the network's ends."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from bitsweep.quantize.activations.walk import Block
from bitsweep.quantize.methods.reconstruction.blocks import Network
from bitsweep.quantize.methods.reconstruction.simulation import Simulation, Values

_FLOOR = 0.1
"""Of the mean: a channel that a few samples left idle may still matter."""
_IMAGES = 5
_SMALLEST, _LARGEST = 1e-30, 1e15
"""Of a variance. Past the largest it is a mask's, which is the same in both models."""


def _channel_axis(samples: Tensor) -> int:
    return 2 if samples.ndim >= _IMAGES else samples.ndim - 1


def _leveller(end: Tensor) -> Callable[[Tensor], Tensor]:
    """Shrinks what all of an end's channels have in common, until it counts as one of them.

    Otherwise most of a classifier's error can be a shift of all its logits, which changes no class.
    """
    axis, end = _channel_axis(end), end.detach()
    common = end.mean(axis, keepdim=True)
    ratio = (end - common).square().mean() / ((end.shape[axis] - 1) * common.var(correction=0))
    taken = 1 - ratio.nan_to_num(1).clamp(max=1).sqrt()
    return lambda values: values - taken * values.mean(axis, keepdim=True)


def channel_importance(network: Network, batches: Iterable[Values]) -> dict[str, Tensor]:
    """For the blocks' outputs, each channel's squared gradient from random directions at the ends.

    That is the diagonal of the Gauss-Newton matrix, as in BRECQ (Li et al., 2021).
    """
    floats, sums = Simulation(network), dict[str, Tensor]()
    for given in batches:
        values, inner = dict(given), dict[str, Tensor]()
        for block in network.blocks:
            values |= (results := floats.run(block, values))
            between = (
                x for x in results if results[x].is_floating_point() and x not in network.ends
            )
            inner |= {name: results[name].requires_grad_() for name in between}
        ends = [values[name] for name in network.ends if values[name].requires_grad]
        directions = [_leveller(x)(torch.randn_like(x)) / x.detach().norm() for x in ends]
        if not ends:
            continue
        gradients = torch.autograd.grad(ends, list(inner.values()), directions, allow_unused=True)
        for name, gradient in zip(inner, gradients, strict=True):
            if gradient is not None and gradient.ndim > 1:
                others = [x for x in range(gradient.ndim) if x != _channel_axis(gradient)]
                sums[name] = sums.get(name, 0) + gradient.square().sum(others, keepdim=True)
    usable = {name: x for name, x in sums.items() if x.isfinite().all() and x.any()}
    return {name: x / x.mean() + _FLOOR for name, x in usable.items()}


class Loss:
    """Weighted squared errors over the variances. The ends count as much as all the others."""

    def __init__(
        self,
        network: Network,
        block: Block,
        importance: Mapping[str, Tensor],
        aims: Values,
    ) -> None:
        weights, self._levellers = {}, {}
        for name in block.outputs:
            if (aim := aims[name]).is_floating_point():
                if name in network.ends:
                    self._levellers[name] = _leveller(aim)
                    aim = self._levellers[name](aim)
                weight = importance.get(name, aim.new_ones(()))
                if (
                    _SMALLEST
                    < (variance := (weight * (aim - aim.mean()).square()).mean())
                    < _LARGEST
                ):
                    weights[name] = weight / variance
        ends = len(weights.keys() & network.ends)
        self._weights = {
            name: weight / (ends if name in network.ends else len(weights) - ends)
            for name, weight in weights.items()
        }

    def __call__(self, got: Values, aims: Values) -> Tensor:
        errors = {name: got[name] - aims[name] for name in self._weights}
        errors |= {x: level(errors[x]) for x, level in self._levellers.items() if x in errors}
        weighted = ((weight * errors[x].square()).mean() for x, weight in self._weights.items())
        return sum(weighted, torch.zeros(()))
