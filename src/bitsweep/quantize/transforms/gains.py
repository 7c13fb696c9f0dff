"""What the transforms share: a gain for each channel, and new constants for the nodes."""

import numpy as np
import onnx

from bitsweep.graph.rewriting import Match, Replacement, everywhere, rewrite

LARGEST_GAIN = 1e3


def channel_gains(over: np.ndarray, under: np.ndarray) -> np.ndarray:
    """Channels with nothing on either side are left as they are."""
    ratio = np.divide(over, under, out=np.ones_like(over), where=(over > 0) & (under > 0))
    return np.clip(ratio, 1 / LARGEST_GAIN, LARGEST_GAIN).astype(np.float32)


NewConstants = dict[str, dict[int, np.ndarray]]
"""By a node's output, and then by the index of its input."""


def with_constants(model: onnx.ModelProto, constants: NewConstants) -> onnx.ModelProto:
    def replace(op: Match) -> Replacement:
        if not (own := constants.get(op.name)):
            return None
        inputs = op.inputs[: len(op.node.inputs)]
        for index, values in own.items():
            inputs[index] = op.constant(values.astype(np.float32), inputs[index].name)
        return op.again(*inputs)

    return rewrite(model, everywhere(model, replace))
