"""A rounding as parameters that gradients can move, and back."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bitsweep.quantize.activations.clipping import Quantization
from bitsweep.quantize.methods.nearest import Grid
from bitsweep.quantize.qdq.insert import QuantizedLayer
from bitsweep.quantize.settings import Weights

_MOST_LEARNED_BITS = 7
"""Wider weights have next to nothing to gain, and would have to keep the pair limit."""
_CELL, _TOWARDS = 0.49, 0.3
"""How far a code may be from its grid point, and how much of that leans to the float weight."""


def _rounded_in_place(values: Tensor) -> Tensor:
    """Autograd does not see it, so the gradient passes straight through."""
    with torch.no_grad():
        return values.round_()


class LearnedStep:
    """An activation's scale, as the logarithm of its change (Esser et al., 2020, LSQ)."""

    def __init__(self, device: torch.device) -> None:
        self.change = torch.zeros((), device=device)

    def apply(self, values: Tensor, how: Quantization, channel_scale: Tensor | None) -> Tensor:
        scale = float(how.scale) * self.change.exp()
        scale = scale if channel_scale is None else scale * channel_scale
        steps = functional.hardtanh(values * (1 / scale), -how.zero, 2**how.bits - 1 - how.zero)
        return _rounded_in_place(steps) * scale

    def result(self, how: Quantization) -> Quantization:
        return replace(how, scale=np.float32(how.scale * np.exp(self.change.item())))


class LearnedLayer:
    """`codes` count grid points from the lowest, and are rounded wherever they are used.

    `change` is the logarithm of the scales' change. `shift` moves the bias, in units of `spread`.
    The bias also takes back what moved weights do to the `mean` patch. Otherwise that one
    direction, in which all of a channel's weights move alike, would limit every step.
    """

    def __init__(
        self, start: QuantizedLayer, how: Weights, mean: np.ndarray | None, device: torch.device
    ) -> None:
        def tensor(array: np.ndarray | float) -> Tensor:
            return torch.tensor(np.asarray(array, np.float32), device=device)

        self._start, weights, layer = start, start.weights, start.layer
        self._grid = grid = Grid.of(how.bits, how.symmetric)
        self.has_codes = how.number_format.is_integer and how.bits <= _MOST_LEARNED_BITS
        # The scales of groups must stay what float16 holds.
        self.has_scales = weights.scale is not None and not weights.group_size
        self.change = tensor(np.zeros(np.asarray(weights.scale).shape if self.has_scales else ()))
        self.shift, self.spread = tensor(np.zeros(layer.outputs)), tensor(1)
        scale = weights.spread(weights.scale, 1) if weights.group_size else weights.scale
        zero = weights.spread(weights.zero, 0) if weights.group_size else weights.zero
        self.codes = tensor((weights.values.astype(np.float32) - grid.low) / grid.step)
        self._origin = tensor((grid.low - (0 if zero is None else zero)) / grid.step)
        self._scale = tensor(grid.step * (1 if scale is None else scale))
        self._channel_scale = (
            None
            if start.channel_scale is None
            else tensor(layer.scale_by_weight(start.channel_scale))
        )
        self._mean = None if mean is None else tensor(mean[..., None])
        self._bias = (
            None if start.bias is None else tensor(start.bias) + self._at_mean(self._matrix())
        )

    def loosen(self) -> None:
        """Spreads the codes within their cells, towards the float weights.

        From the middles, all that share a gradient's sign would change in the same step.
        """
        exact = self.codes.new_tensor(self._start.layer.scaled_matrix(self._start.channel_scale))
        towards = (exact / self._scale - self._origin - self.codes).clamp(-1, 1)
        scattered = 2 * torch.rand_like(exact) - 1
        self.codes += _TOWARDS * towards + (_CELL - _TOWARDS) * scattered

    def keep_on_grid(self) -> None:
        highest = (self._grid.high - self._grid.low) // self._grid.step
        self.codes.data.clamp_(-_CELL, highest + _CELL)

    def _matrix(self) -> Tensor:
        codes = _rounded_in_place(self.codes.clone()) if self.has_codes else self.codes
        return (codes + self._origin) * (self._scale * self.change.exp())

    def _at_mean(self, matrix: Tensor) -> Tensor | float:
        if self._mean is None:
            return 0
        return (matrix.reshape(len(self._mean), -1, self._mean.shape[1]) @ self._mean).flatten()

    def operands(self) -> tuple[Tensor, Tensor | None]:
        """The weights and the bias as the float graph has them, for an undivided source."""
        layer, matrix, bias = self._start.layer, self._matrix(), self._bias
        if bias is not None:
            bias = bias + self.shift * self.spread - self._at_mean(matrix)
        matrix = matrix if self._channel_scale is None else matrix / self._channel_scale
        spread = matrix.reshape(len(matrix), *layer.shape[2:], -1)
        return spread.movedim(-1, 1).movedim(0, layer.output_axis), bias

    @torch.no_grad()
    def result(self) -> QuantizedLayer:
        weights, (_, bias) = self._start.weights, self.operands()
        if self.has_codes:
            integers = self.codes.round().cpu().numpy() * self._grid.step + self._grid.low
            weights = replace(weights, values=integers.astype(weights.values.dtype))
        if self.has_scales:
            weights = replace(weights, scale=weights.scale * self.change.exp().cpu().numpy())
        return replace(
            self._start, weights=weights, bias=None if bias is None else bias.cpu().numpy()
        )
