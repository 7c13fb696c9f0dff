"""The positions of its source that a convolution reads for each of its outputs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np
import onnx

from bitsweep.graph.reading import attribute


@dataclass(frozen=True)
class Window:
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]

    @staticmethod
    def of(node: onnx.NodeProto, size: tuple[int, ...]) -> Window:
        ones = [1] * len(size)
        strides, dilations = (attribute(node, name, ones) for name in ("strides", "dilations"))
        pads = attribute(node, "pads", [0] * 2 * len(size))
        if attribute(node, "auto_pad", b"").startswith(b"SAME"):
            # Which side takes an odd margin hardly matters to statistics.
            margins = (np.array(size) - 1) * dilations
            pads = [*margins // 2, *(margins + 1) // 2]
        return Window(size, tuple(strides), tuple(dilations), tuple(pads))

    @property
    def is_pointwise(self) -> bool:
        """Whether it reads every position once, and no padding."""
        return max(*self.size, *self.strides) == 1 and not any(self.pads)

    def positions(self, shape: tuple[int, ...]) -> np.ndarray:
        """[output position][tap]: flat indices into [image][position...], and -1 for padding."""
        return _positions(self, shape)


@lru_cache(64)
def _positions(window: Window, shape: tuple[int, ...]) -> np.ndarray:
    rank = len(window.size)
    margins = (0, 0), *zip(window.pads[:rank], window.pads[rank:], strict=True)
    indices = np.arange(prod(shape), dtype=np.int32).reshape(shape)
    padded = np.pad(indices, margins, constant_values=-1)
    reach = (np.array(window.size) - 1) * window.dilations + 1
    view = np.lib.stride_tricks.sliding_window_view(padded, tuple(reach), tuple(range(1, rank + 1)))
    steps = (slice(None, None, step) for step in (1, *window.strides, *window.dilations))
    return view[tuple(steps)].reshape(-1, prod(window.size))
