"""ONNX Runtime adds a plane in one float32 sum, so on large images it is no reference."""

import numpy as np
import onnx
from onnx import TensorProto
from onnx_ir import Value

from bitsweep.graph.rewriting import Match, rewrite


def with_exact_norms(model: onnx.ModelProto) -> onnx.ModelProto:
    """Its instance norms are computed in float64."""
    return rewrite(model, {"InstanceNormalization": _normalize})


def _normalize(op: Match) -> Value:
    def wide(value: Value, shape: list[int]) -> Value:
        return op("Reshape", op("Cast", value, to=TensorProto.DOUBLE), shape)

    source, gain, shift = op.inputs[:3]
    planes = wide(source, [0, 0, -1])
    centred = op("Sub", planes, op("ReduceMean", planes, [2]))
    variance = op("ReduceMean", op("Mul", centred, centred), [2])
    spread = op("Sqrt", op("Add", variance, np.float64(op.attribute("epsilon", 1e-5))))
    scaled = op("Mul", centred, op("Div", wide(gain, [-1, 1]), spread))
    result = op("CastLike", op("Add", scaled, wide(shift, [-1, 1])), source)
    return op("Reshape", result, op("Shape", source))
