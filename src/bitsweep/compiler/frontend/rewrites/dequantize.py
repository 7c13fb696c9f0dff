"""The QDQ forms that TVM's importer lacks: 4-bit types, fp8 weights and blocked scales.

Nothing is lost, as the passes tell a tensor's width from its values and from its Clip.
"""

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx_ir import Value

from bitsweep.graph.rewriting import Match, array_of, rewrite

_FOUR_BITS: dict[int, tuple[type, int, int]] = {
    TensorProto.INT4: (np.int8, -8, 7),
    TensorProto.UINT4: (np.uint8, 0, 15),
}
_FLOAT8 = (
    *(TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E4M3FNUZ),
    *(TensorProto.FLOAT8E5M2, TensorProto.FLOAT8E5M2FNUZ),
)


def widen_qdq(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model may be edited too."""
    model = rewrite(
        model, {"QuantizeLinear": _quantize_and_clip, "DequantizeLinear": _dequantize_constant}
    )
    for tensor in model.graph.initializer:
        if tensor.data_type in _FOUR_BITS:
            wide: np.ndarray = numpy_helper.to_array(tensor).astype(_FOUR_BITS[tensor.data_type][0])
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    return model


def _quantize_and_clip(op: Match) -> Value | None:
    source, scale, zero = op.inputs[:3]
    stored = zero.const_value.dtype if array_of(zero) is not None else op.attribute("output_dtype")
    if stored not in _FOUR_BITS or op.node.outputs[0].is_graph_output():
        return None
    dtype, *bounds = _FOUR_BITS[stored]
    wide = op.again(source, scale, zero or dtype(0), output_dtype=None, saturate=None)
    return op("Clip", *wide, *map(dtype, bounds))


def _dequantize_constant(op: Match) -> Value | None:
    """As the numbers less their zero point, times a scale that broadcasts to them."""
    if any(each.const_value is None for each in op.node.inputs if each):
        return None
    stored, real = (each.const_value.dtype for each in op.inputs[:2])
    block = op.attribute("block_size")
    if not block and stored not in _FLOAT8 and real == TensorProto.FLOAT:
        return None
    data, scale, zero = map(array_of, op.inputs[:3])
    axis = op.attribute("axis", 1) % max(data.ndim, 1)

    def spread(values: np.ndarray) -> np.ndarray:
        if block:
            return values.take(np.arange(data.shape[axis]) // block, axis)
        return values.reshape([-1 if i == axis else 1 for i in range(data.ndim)])

    if stored in _FLOAT8:
        numbers = op("Cast", data.astype(np.float16), to=TensorProto.FLOAT)
    else:
        integers = data.astype(np.int32) - (0 if zero is None else spread(zero.astype(np.int32)))
        if ml_dtypes.iinfo(data.dtype).bits <= 8:
            integers = integers.astype(np.int16)
        numbers = op("DequantizeLinear", integers, np.float32(1), axis=0)
    product = op("Mul", numbers, spread(scale).astype(np.float32))
    return product if real == TensorProto.FLOAT else op("Cast", product, to=int(real))
