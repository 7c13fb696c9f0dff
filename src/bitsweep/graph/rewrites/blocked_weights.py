"""The packed weights of ONNX Runtime's block quantizer, as a standard DequantizeLinear."""

from typing import Any

import ml_dtypes
import numpy as np
from onnx_ir import Value

from bitsweep.graph.rewriting import Match, array_of
from bitsweep.support.errors import BitsweepError

_CODE_TYPES = {2: ml_dtypes.uint4, 4: ml_dtypes.uint4, 8: np.uint8}


def matrix(op: Match) -> Value:
    """MatMulNBits' weights, as [input][output]."""
    packed, scales, zeros, order = _constants(op, 1, 2, 3, 4)
    inputs, outputs, block = (op.attribute(name) for name in ("K", "N", "block_size"))
    if order is not None or op.attribute("weight_prepacked"):
        raise _refusal(op, "has its weights reordered, by g_idx or for one device")
    if zeros is not None and zeros.dtype != np.uint8:
        raise _refusal(op, "has zero points that are not integers")
    scales = scales.reshape(outputs, -1)
    codes = _unpacked(op, packed.reshape(outputs, -1))[:, :inputs]
    zeros = _zero_points(op, zeros, scales.shape)
    return op("DequantizeLinear", codes.T, scales.T, zeros.T, axis=0, block_size=block)


def table(op: Match) -> Value:
    """GatherBlockQuantized's data."""
    codes, scales, zeros = _constants(op, 0, 2, 3)
    if codes.dtype == np.uint8:
        codes, zeros = _unpacked(op, codes), _zero_points(op, zeros, scales.shape)
    elif codes.dtype not in (ml_dtypes.int4, ml_dtypes.uint4):
        raise _refusal(op, f"holds {codes.dtype} values")
    axis, block = op.attribute("quantize_axis", 1) % codes.ndim, op.attribute("block_size", 128)
    if zeros is None:
        zeros = np.zeros(scales.shape, codes.dtype)
    return op("DequantizeLinear", codes, scales, zeros, axis=axis, block_size=block)


def _refusal(op: Match, form: str) -> BitsweepError:
    return BitsweepError(f"{op.label} {form}. Quantize the model to the QDQ form instead.")


def _constants(op: Match, *positions: int) -> list[Any]:
    """None for an input that is left out."""
    values = [op.inputs[position] for position in positions]
    if any(value and value.const_value is None for value in values):
        raise _refusal(op, "has weights that are not constants")
    return list(map(array_of, values))


def _unpacked(op: Match, packed: np.ndarray) -> np.ndarray:
    """Along the last axis, each byte's lowest bits first."""
    bits = op.attribute("bits", 4)
    if bits not in _CODE_TYPES:
        raise _refusal(op, f"has {bits} bits, and not 2, 4 or 8")
    codes = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return np.asarray(codes.reshape(*packed.shape[:-1], -1), _CODE_TYPES[bits])


def _zero_points(op: Match, packed: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    """Each row is padded to whole bytes. Without any, zero is the middle code."""
    if packed is None:
        bits = op.attribute("bits", 4)
        return np.full(shape, 2 ** (bits - 1), _CODE_TYPES[bits])
    return _unpacked(op, packed.reshape(*shape[:-1], -1))[..., : shape[-1]]
