"""The order in which a CPU's direct convolutions read their weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bitsweep.compiler.ir.kernel import Kernel


@dataclass(frozen=True)
class Panels:
    """A panel is the weights under `width` output channels. It reads `span` input blocks.

    In a grouped convolution a panel covers the groups that it touches, with zeros between them.
    """

    kernel: Kernel
    width: int

    @property
    def count(self) -> int:
        return self.kernel.dst.blocks * self.kernel.block // self.width

    @property
    def span(self) -> int:
        kernel = self.kernel
        groups = kernel.conv.groups
        inputs, outputs = kernel.src.channels // groups, kernel.dst.channels // groups
        starts = np.arange(self.count) * self.width
        last_group = np.minimum((starts + self.width - 1) // outputs, groups - 1)
        ends = ((last_group + 1) * inputs - 1) // kernel.src.block + 1
        return int((ends - self.lowest_block(np.arange(self.count))).max())

    def lowest_block(self, panel: Any) -> Any:
        """Takes arrays and TIR too."""
        src, dst, groups = self.kernel.src, self.kernel.dst, self.kernel.conv.groups
        group = panel * self.width // (dst.channels // groups)
        return group * (src.channels // groups) // src.block


def weight_rows(kernel: Kernel, weights: np.ndarray, width: int, depth: int) -> np.ndarray:
    """OIHW to [panel][input block][ky][step][output channel][depth], the order of use.

    The inputs under one kernel row are cut into steps, and zeros complete the last step.
    """
    panels, src, groups = Panels(kernel, width), kernel.src, kernel.conv.groups
    span, (outputs, inputs, height, taps) = panels.span, weights.shape
    wide = np.zeros((panels.count * width, span * src.block, height, taps), weights.dtype)
    channel = np.arange(outputs)
    first_block = np.minimum(panels.lowest_block(channel // width), src.blocks - span)
    first = channel // (outputs // groups) * inputs - first_block * src.block
    if groups == 1:
        wide[:outputs, :inputs] = weights
    else:
        wide[channel[:, None], first[:, None] + np.arange(inputs)] = weights
    rows = wide.reshape(-1, span, src.block, height, taps).transpose(0, 1, 3, 4, 2)
    rows = rows.reshape(-1, span * height, taps * src.block)
    rows = np.pad(rows, ((0, 0), (0, 0), (0, -taps * src.block % depth)))
    return rows.reshape(panels.count, width, -1, depth).swapaxes(1, 2)


def pairs_fit(kernel: Kernel, weights: np.ndarray) -> bool:
    """Whether every neighbouring pair of products with uint8 values sums within int16."""
    pairs = weight_rows(kernel, weights, kernel.block, 2).astype(np.int16)
    # A pair of unlike signs is largest with one activation zero, which always fits.
    return bool((abs(pairs[..., 0] + pairs[..., 1]) <= 128).all())
