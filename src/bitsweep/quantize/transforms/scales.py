"""What the transforms share: a scale for each channel, and new constants for the nodes."""

import numpy as np
import onnx

from bitsweep.graph.rewriting import Match, Replacement, everywhere, rewrite

LARGEST_SCALE = 1e3


def channel_scales(over: np.ndarray, under: np.ndarray) -> np.ndarray:
    """Channels with nothing on either side are left as they are."""
    ratio = np.divide(over, under, out=np.ones_like(over), where=(over > 0) & (under > 0))
    return np.clip(ratio, 1 / LARGEST_SCALE, LARGEST_SCALE).astype(np.float32)


NewConstants = dict[str, dict[int, np.ndarray]]
"""By a node's output, and then by the index of its input."""


def with_constants(model: onnx.ModelProto, constants: NewConstants) -> onnx.ModelProto:
    def replace(op: Match) -> Replacement:
        if not (changed := constants.get(op.name)):
            return None
        inputs = op.inputs[: len(op.node.inputs)]
        for index, values in changed.items():
            inputs[index] = op.constant(values.astype(np.float32), inputs[index].name)
        return op.again(*inputs)

    return rewrite(model, everywhere(model, replace))
