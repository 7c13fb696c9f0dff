"""The image operators that early ONNX had and then dropped."""

from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx_ir import Value

from bitsweep.graph.onnx_file import default_opset
from bitsweep.graph.rewriting import Match, Rule, rewrite

_OPSETS = range(7, 10)
"""Add broadcasts from the first of these, and Slice takes attributes up to the last."""


def rewrite_removed_operators(model: onnx.ModelProto) -> onnx.ModelProto:
    if default_opset(model) not in _OPSETS:
        return model

    def affine(op: Match, gain: float, shift: Any) -> Value:
        dtype = helper.tensor_dtype_to_np_dtype(model.graph.output[0].type.tensor_type.elem_type)
        factor, term = (np.asarray(v, dtype if dtype.kind == "f" else "f4") for v in (gain, shift))
        return op("Add", op("Mul", op.inputs[0], factor), term)

    rules: dict[str, Rule] = {
        "Affine": lambda op: affine(op, op.attribute("alpha", 1), op.attribute("beta", 0)),
        "ImageScaler": lambda op: affine(
            op, op.attribute("scale", 1), np.reshape(op.attribute("bias", 0), (-1, 1, 1))
        ),
        "Crop": _crop,
    }
    return rewrite(model, rules)


def _crop(op: Match) -> Value:
    left, top, right, bottom = op.attribute("border", [0] * 4)
    ends = [-margin or np.iinfo(np.int32).max for margin in (bottom, right)]
    if size := op.attribute("scale"):
        ends = [top + size[0], left + size[1]]
    return op("Slice", op.inputs[0], starts=[top, left], ends=ends, axes=[2, 3])
