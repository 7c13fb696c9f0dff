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
        model,
        {
            "QuantizeLinear": lambda op: _in_blocks(op) or _quantize_and_clip(op),
            "DequantizeLinear": lambda op: _in_blocks(op) or _dequantize_constant(op),
        },
    )
    for tensor in model.graph.initializer:
        if tensor.data_type in _FOUR_BITS:
            wide: np.ndarray = numpy_helper.to_array(tensor).astype(_FOUR_BITS[tensor.data_type][0])
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    return model


def _in_blocks(op: Match) -> Value | None:
    """An activation that is rounded to int8 in whole blocks of its last axis, or back."""
    (source, scale, zero), block = op.inputs[:3], op.attribute("block_size")
    if not block or source.const_value is not None or zero is not None:
        return None
    (kind, shape), axis = op.type_of(source), op.attribute("axis", 1)
    is_rounding = op.node.op_type == "QuantizeLinear"
    types = (kind, op.attribute("output_dtype")) if is_rounding else (op.type_of(scale)[0], kind)
    if types != (TensorProto.FLOAT, TensorProto.INT8) or axis not in (-1, len(shape) - 1):
        return None
    if not shape or (shape[-1] or 0) % block:
        return None
    kept = [0] * (len(shape) - 1)
    blocks, steps = (
        op("Reshape", source, [*kept, -1, block]),
        op("Unsqueeze", scale, [-1]),
    )
    if is_rounding:
        whole = op("Clip", op("Round", op("Div", blocks, steps)), np.float32(-128), np.float32(127))
        return op("Reshape", op("Cast", whole, to=TensorProto.INT8), [*kept, -1])
    return op("Reshape", op("Mul", op("Cast", blocks, to=TensorProto.FLOAT), steps), [*kept, -1])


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
    if any(operand.const_value is None for operand in op.node.inputs if operand):
        return None
    stored, real = (operand.const_value.dtype for operand in op.inputs[:2])
    block = op.attribute("block_size")
    if not block and stored not in _FLOAT8 and real == TensorProto.FLOAT:
        return None
    data, scale, zero = map(array_of, op.inputs[:3])
    axis, shape = op.attribute("axis", 1) % max(data.ndim, 1), list(data.shape)
    is_parted = block and data.shape[axis] % block == 0
    if is_parted:
        # A scale for every weight would take eight times the memory of the weights.
        data = data.reshape(*shape[:axis], -1, block, *shape[axis + 1 :])

    def spread(values: np.ndarray) -> np.ndarray:
        if is_parted:
            return np.expand_dims(values, axis + 1)
        if block:
            return values.take(np.arange(data.shape[axis]) // block, axis)
        return values.reshape([-1 if i == axis else 1 for i in range(data.ndim)])

    if stored in _FLOAT8:
        numbers = op("Cast", data.astype(np.float16), to=TensorProto.FLOAT)
    else:
        bits, has_zero = ml_dtypes.iinfo(data.dtype).bits, zero is not None and zero.any()
        fits = bits < 8 or (data.dtype == np.int8 and not has_zero)
        dtype = np.int8 if fits else np.int16 if bits == 8 else np.int32
        integers = data.astype(dtype)
        if has_zero:
            integers -= spread(zero.astype(dtype))
        numbers = op("DequantizeLinear", integers, np.float32(1), axis=0)
    product = op("Mul", numbers, spread(scale).astype(np.float32))
    product = op("Reshape", product, shape) if is_parted else product
    return product if real == TensorProto.FLOAT else op("Cast", product, to=int(real))
