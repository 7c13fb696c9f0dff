"""How far two right implementations of one quantized file can differ."""

import numpy as np
import onnx

from bitsweep.graph.reading import attribute
from bitsweep.graph.rewriting import Match, Replacement, rewrite

_NARROW_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def roundings(model: onnx.ModelProto) -> set[str]:
    """The results of the nodes that round an activation."""
    constants = {tensor.name for tensor in model.graph.initializer}
    return {
        node.output[0]
        for node in model.graph.node
        if node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear")
        or (node.op_type == "Cast" and attribute(node, "to", 0) in _NARROW_FLOATS)
        if node.input[0] not in constants
    }


def rounded_types(model: onnx.ModelProto) -> list[np.dtype]:
    """The half-precision types that it rounds activations to."""
    rounded = roundings(model)
    casts = (
        node for node in model.graph.node if node.op_type == "Cast" and node.output[0] in rounded
    )
    codes = sorted({attribute(node, "to", 0) for node in casts})
    return list(map(onnx.helper.tensor_dtype_to_np_dtype, codes))


def dithered(
    model: onnx.ModelProto, size: float = 2**-8, frequency: float = 12345
) -> onnx.ModelProto:
    """The same model, with values nudged by up to the share `size` before they are rounded.

    An operator may be one step off, and such steps grow with depth just as these do.
    """
    rounded = roundings(model)

    def nudge(op: Match) -> Replacement:
        if op.name not in rounded:
            return None
        source, *rest = op.node.inputs
        real = op("Cast", source, to=onnx.TensorProto.FLOAT)
        wave = op("Sin", op("Mul", real, np.float32(frequency)))
        nudged = op("Add", real, op("Mul", op("Mul", wave, np.float32(size)), real))
        return op.again(op("CastLike", nudged, source), *rest)

    return rewrite(model, dict.fromkeys(("QuantizeLinear", "DynamicQuantizeLinear", "Cast"), nudge))
