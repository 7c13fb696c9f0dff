"""torch writes global pooling as ReduceMean, which ONNX Runtime runs slowly and never quantizes."""

import onnx
from onnx_ir import Value

from bitsweep.graph.rewriting import Match, array_of, rewrite


def name_global_pooling(model: onnx.ModelProto) -> onnx.ModelProto:
    return rewrite(model, {"ReduceMean": _global_pooling})


def _global_pooling(op: Match) -> Value | None:
    source, axes = op.inputs[0], array_of(op.inputs[1])
    if axes is None or len(source.shape or ()) != 4 or not op.attribute("keepdims", 1):
        return None
    return op("GlobalAveragePool", source) if sorted(axes % 4) == [2, 3] else None
