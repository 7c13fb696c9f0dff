"""Restates 3-D and transposed convolutions as plain 2-D ones, for which there are kernels."""

from collections.abc import Callable, Iterable
from typing import SupportsInt

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.ir.constants import conversion, evaluate, is_constant, narrow_and_scales
from bitsweep.compiler.ir.graph import (
    OPAQUE_PATTERN,
    Graph,
    dtype_of,
    op_name,
    rewriting_pass,
    shape_of,
    sizes_of,
)

_UNFUSED = {"op_pattern": OPAQUE_PATTERN}
"""Fused into the copies, the layer before would be rounded once for each, and unseen."""


def restate_convolutions() -> tvm.transform.Pass:
    return rewriting_pass("RestateConvolutions", _restate)


def _restate(graph: Graph, _var: Var, call: Call) -> Expr | None:
    restate = {"nn.conv3d": _over_frames, "nn.conv2d_transpose": _by_phases}.get(op_name(call))
    if not restate or not shape_of(call) or dtype_of(call) != "float32":
        return None
    source, weights = call.args
    return restate(graph, call) if is_constant(graph, weights) and shape_of(source) else None


def _integers(values: Iterable[SupportsInt]) -> list[int]:
    return [int(value) for value in values]


def _over_frames(graph: Graph, call: Call) -> Expr:
    """Each output frame is an image, whose channels are those of all the frames that it reads."""
    source, weights = call.args
    (batch, channels, depth, height, width), result = sizes_of(source), sizes_of(call)
    outputs, inputs, taps, *window = sizes_of(weights)
    strides, dilation, pads = map(
        _integers, (call.attrs.strides, call.attrs.dilation, call.attrs.padding)
    )
    frames, groups = result[2], channels // inputs

    def unfolded(tensor: te.Tensor, fill: float) -> te.Tensor:
        def element(
            image: Expr, frame: Expr, group: Expr, tap: Expr, channel: Expr, y: Expr, x: Expr
        ) -> Expr:
            z = frame * strides[0] + tap * dilation[0] - pads[0]
            inside = tirx.all(z >= 0, z < depth)
            value = tensor[image, group * inputs + channel, z, y, x]
            return tirx.if_then_else(inside, value, tirx.const(fill, tensor.dtype))

        return te.compute((batch, frames, groups, taps, inputs, height, width), element, "frames")

    def as_images(tensor: Expr, fill: float) -> Expr:
        marks = {"primfunc_name_hint": "unfold", "primfunc_attrs": _UNFUSED}
        spread = graph.emit(graph.builder.call_te(unfolded, tensor, fill, **marks))
        return graph.emit(
            relax.op.reshape(spread, [batch * frames, channels * taps, height, width])
        )

    by_tap = graph.emit(relax.op.permute_dims(weights, [0, 2, 1, 3, 4]))
    flat = graph.emit(relax.op.reshape(by_tap, [outputs, taps * inputs, *window]))
    margins = [*pads[1:3], *pads[4:]]
    stacked = _before_dequantizing(graph, source, as_images)
    images = relax.op.nn.conv2d(stacked, flat, strides[1:], margins, dilation[1:], groups)
    by_frame = graph.emit(
        relax.op.reshape(graph.emit(images), [batch, frames, outputs, *result[3:]])
    )
    return relax.op.permute_dims(by_frame, [0, 2, 1, 3, 4])


def _before_dequantizing(graph: Graph, source: Expr, move: Callable[[Expr, float], Expr]) -> Expr:
    """`move` takes a tensor and what stands for zero in it."""
    if not conversion(graph, source, "dequantize"):
        return move(source, 0.0)
    integers, *parameters = graph.value(source).args
    scale, zero = (evaluate(graph, parameter).ravel()[0] for parameter in parameters)
    constants = (relax.const(np.asarray(number)) for number in (scale, zero))
    return graph.emit(relax.op.dequantize(move(integers, int(zero)), *constants, axis=0))


def _by_phases(graph: Graph, call: Call) -> Expr | None:
    """With stride s, every s-th output uses the same taps: a convolution for each such phase."""
    if _integers(call.attrs.dilation) != [1, 1]:
        return None
    source, weights = call.args
    (batch, outputs, *extent), groups = sizes_of(call), int(call.attrs.groups)
    inputs, _, *size = sizes_of(weights)
    stride = np.array(_integers(call.attrs.strides))
    first = np.array(_integers(call.attrs.padding)[:2])
    taps = -(-np.array(size) // stride)
    positions = -(-(first + extent) // stride)
    after = np.maximum(positions - sizes_of(source)[2:], 0)
    if min(first) < 0:
        return None

    def arranged(values: np.ndarray, mode: str = "constant") -> np.ndarray:
        whole = np.pad(values, [(0, 0), (0, 0), *((0, n) for n in taps * stride - size)], mode)  # type: ignore[call-overload]
        cut = whole.reshape(groups, inputs // groups, -1, taps[0], stride[0], taps[1], stride[1])
        flipped = cut[:, :, :, ::-1, :, ::-1].transpose(0, 4, 6, 2, 1, 3, 5)
        return np.ascontiguousarray(flipped).reshape(-1, inputs // groups, *taps)

    margins = [*(taps - 1).tolist(), *after.tolist()]
    phases = graph.emit(
        relax.op.nn.conv2d(source, _rearranged(graph, weights, arranged), 1, margins, 1, groups)
    )
    rows, columns = sizes_of(phases)[2:]
    # A phase's channels lie together, so weaving the phases copies whole blocks.
    by_phase = [batch, groups, *stride.tolist(), outputs // groups, rows, columns]
    split = graph.emit(relax.op.reshape(phases, by_phase))
    woven = graph.emit(relax.op.permute_dims(split, [0, 1, 4, 5, 2, 6, 3]))
    whole = graph.emit(
        relax.op.reshape(woven, [batch, outputs, *(stride * [rows, columns]).tolist()])
    )
    return relax.op.strided_slice(whole, [2, 3], first.tolist(), (first + extent).tolist())


def _rearranged(graph: Graph, weights: Expr, arrange: Callable[..., np.ndarray]) -> Expr:
    """Quantized weights stay integers."""
    narrow = narrow_and_scales(graph, weights)
    if not narrow or narrow[0].dtype.kind != "i" or abs(narrow[0]).max() > np.iinfo(np.int16).max:
        return relax.const(arrange(evaluate(graph, weights)))
    one, zero = relax.const(np.asarray(1, np.float32)), relax.const(np.asarray(0, np.int16))
    integers = graph.emit(
        relax.op.dequantize(relax.const(arrange(narrow[0].astype(np.int16))), one, zero, axis=0)
    )
    return graph.emit(
        relax.op.multiply(integers, relax.const(arrange(narrow[1], "edge"), "float32"))
    )
