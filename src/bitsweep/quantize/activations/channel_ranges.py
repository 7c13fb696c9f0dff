"""How large each channel of an activation grows during calibration."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from bitsweep.data.inputs import Inputs
from bitsweep.quantize.activations.calibration import observe


@dataclass(frozen=True, eq=False)
class ChannelRanges:
    """Each array has a figure for each channel. `shape` is that of one batch of the tensor.

    `extremes` are the sizes of the lowest and the highest value. `runners_up` are what they would
    be without the batch that set them, which shows how far an unseen input may overshoot.
    """

    shape: tuple[int, ...]
    axis: int
    extremes: np.ndarray
    runners_up: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    count: int

    @staticmethod
    def of(values: np.ndarray, axis: int) -> "ChannelRanges":
        others = tuple(other for other in range(values.ndim) if other != axis)
        extremes = np.array([-values.min(others, initial=0), values.max(others, initial=0)], float)
        with np.errstate(over="ignore", invalid="ignore"):
            total, squares = (v.sum(others).astype(float) for v in (values, np.square(values)))
        count, nothing = values.size // values.shape[axis], np.zeros_like(extremes)
        return ChannelRanges(values.shape, axis, extremes, nothing, total, squares, count)

    def joined(self, other: "ChannelRanges") -> "ChannelRanges":
        ranked = np.sort([self.extremes, self.runners_up, other.extremes, other.runners_up], axis=0)
        sums = self.total + other.total, self.squares + other.squares
        count = self.count + other.count
        return ChannelRanges(self.shape, self.axis, ranked[-1], ranked[-2], *sums, count)

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self.squares / self.count - np.square(self.total / self.count), 0)

    def spread(self, figures: np.ndarray) -> np.ndarray:
        """Shaped to broadcast to the tensor."""
        return figures.reshape(-1, *[1] * (len(self.shape) - 1 - self.axis))


def measure_channels(
    model: onnx.ModelProto, axes: Mapping[str, int | None], inputs: Inputs, threads: int
) -> dict[str, ChannelRanges]:
    """Without an axis, the channels are those of an image, or else the last axis.

    A tensor is left out if it has no channels, changes its shape or is not finite.
    """
    found: dict[str, ChannelRanges] = {}
    unfit: set[str] = set()
    for values in observe(model, axes, inputs, threads, "inputs measured by channel"):
        for name, value in values.items():
            known = found.get(name)
            if value.ndim < 2 or not value.size or (known and known.shape != value.shape):
                unfit.add(name)
                continue
            axis = axes[name] or (1 if value.ndim == 4 else -1)
            ranges = ChannelRanges.of(value, axis % value.ndim)
            found[name] = known.joined(ranges) if known else ranges
    return {n: r for n, r in found.items() if n not in unfit and np.isfinite(r.squares).all()}
