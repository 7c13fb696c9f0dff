"""Lets a float kernel keep its weights narrow, and round its own source to half precision."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import tvm
from tvm import relax
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.calls import KernelCall
from bitsweep.compiler.constants import half_rounding, narrow_and_scales
from bitsweep.compiler.graph import Graph, rewriting_pass
from bitsweep.compiler.kernels.epilogue import Step
from bitsweep.compiler.kernels.layout import block_size
from bitsweep.compiler.kernels.packing import FLOAT_TYPES, integer_storage, scale_group
from bitsweep.compiler.kernels.spec import Conv, Storage


def lower_narrow_floats() -> tvm.transform.Pass:
    return rewriting_pass("LowerNarrowFloats", _lower)


def _lower(graph: Graph, _var: Var, value: Call) -> Expr | None:
    call = KernelCall.match(value)
    if not call or not isinstance(call.kernel.op, Conv) or call.kernel.is_integer:
        return None
    source, half = half_rounding(graph, call.inputs[0])
    call = replace(call.with_conv(rounding=half), inputs=(source,))
    if narrow := narrow_and_scales(graph, call.weights):
        lowered = _with_narrow_weights(call, *narrow)
        if isinstance(lowered, str):
            lowered = replace(
                call, reasons=(*call.reasons, f"weights in float32 because {lowered}")
            )
        call = lowered
    return call.build(value.ty)


def _holds(dtype: type, values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return bool((values.astype(dtype).astype(values.dtype) == values).all())


def _with_narrow_weights(
    call: KernelCall, weights: np.ndarray, scales: np.ndarray
) -> KernelCall | str:
    kernel, group = call.kernel, scale_group(scales)
    if kernel.is_depthwise:
        return "a depthwise layer has so few"
    is_integer = np.issubdtype(weights.dtype, np.integer)
    can_group = is_integer and kernel.conv.groups == 1 and kernel.src.block == block_size()
    if group is None or (group and not can_group):
        return f"their scales do not cover whole blocks of {block_size()} integer inputs"
    if not is_integer:
        is_float16 = weights.dtype == np.float16
        is_float8 = (
            is_float16 and not kernel.conv.rounding and _holds(FLOAT_TYPES["float8"], weights)
        )
        half = Storage("float16" if is_float16 else "bfloat16", 16)
        storage = Storage("float8", 8) if is_float8 else half
        weights = weights.astype(np.float32)
    elif packed := integer_storage(weights, kernel.pads_weights, group):
        storage = packed
    else:
        return "they span more than 8 bits"
    call = replace(call, weights=relax.const(weights))
    if group:
        storage = replace(storage, scales="float16" if _holds(np.float16, scales) else "float32")
        return replace(call.with_conv(storage=storage), scales=relax.const(scales, "float32"))
    return replace(
        call.with_conv(storage=storage), steps=(Step.of("affine", scales[:, 0, 0, 0], 0),)
    )
