"""A Resize's scales for every axis.

ONNX Runtime's optimizer moves a Transpose through a Resize as if that had no `axes`.
"""

import numpy as np
import onnx

from bitsweep.graph.rewriting import Match, Replacement, array_of, rewrite


def scale_every_axis(model: onnx.ModelProto) -> onnx.ModelProto:
    return rewrite(model, {"Resize": _without_axes})


def _without_axes(op: Match) -> Replacement:
    source, scales, axes = op.inputs[0], array_of(op.inputs[2]), op.attribute("axes")
    crops = op.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    if not axes or scales is None or not scales.size or crops:
        return None
    everywhere = np.ones(len(op.type_of(source)[1]), np.float32)
    if not everywhere.size:
        return None
    everywhere[list(axes)] = scales
    return op.again(source, None, everywhere, axes=None)
