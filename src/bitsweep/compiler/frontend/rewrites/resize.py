"""Resize as gathers and weights, axis by axis. TVM's own misplaces many of its forms."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import Value

from bitsweep.compiler.frontend.refusals import element_type, fixed_shape, refusal
from bitsweep.graph.rewriting import Match, array_of

_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def rewrite_resize(op: Match) -> Value:
    value = op.inputs[0]
    shape, dtype = fixed_shape(op, value), element_type(op, value)
    if op.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise refusal(op.label, "it crops as it resizes")
    if not shape or any(operand.const_value is None for operand in op.inputs[2:] if operand):
        raise refusal(op.label, "its sizes are not fixed")
    if op.attribute("mode", "nearest") != "nearest" and dtype.kind != "f":
        raise refusal(op.label, "it blends integers")
    for axis, scale, size in _changes(op, shape):
        if (scale, size) == (1, shape[axis]):
            continue
        indices, weights = _taps(op, _sources(op, shape[axis], size, scale), shape[axis], scale)
        terms = [op("Gather", value, taps, axis=axis) for taps in indices]
        value = terms[0]
        for index, (term, weight) in enumerate(zip(terms, weights, strict=False)):
            part = op("Mul", term, weight.reshape(-1, *[1] * (len(shape) - axis - 1)).astype(dtype))
            value = op("Add", value, part) if index else part
    return op("Identity", value)


def _changes(op: Match, shape: Sequence[int]) -> list[tuple[int, float, int]]:
    """Each axis, its scale and its new size."""
    axes = [axis % len(shape) for axis in op.attribute("axes", range(len(shape)))]
    old = np.array([shape[axis] for axis in axes], np.float32)
    if op.inputs[3]:
        sizes = array_of(op.inputs[3])
        scales = sizes.astype(np.float32) / old
        if (policy := op.attribute("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            sizes = np.floor(scales * old + 0.5)
    else:
        scales = array_of(op.inputs[2])
        sizes = scales * old
    return list(zip(axes, scales.tolist(), map(int, sizes), strict=True))


def _sources(op: Match, old: int, new: int, scale: float) -> np.ndarray:
    """Where each output lies in the input. float32 decides ties as ONNX Runtime does."""
    x, half = np.arange(new, dtype=np.float32), np.float32(0.5)
    mode = op.attribute("coordinate_transformation_mode", "half_pixel")
    if mode == "asymmetric":
        return x / scale
    if mode == "align_corners":
        return x * (old - 1) / max(new - 1, 1)
    if mode == "tf_half_pixel_for_nn":
        return (x + half) / scale
    if mode == "pytorch_half_pixel" and new == 1:
        return x
    offset = old / 2 * (1 - new / (old * scale)) if mode == "half_pixel_symmetric" else 0
    return offset + (x + half) / scale - half


def _taps(op: Match, sources: np.ndarray, old: int, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The inputs that each output reads, [tap][output], and their weights if it blends."""
    mode = op.attribute("mode", "nearest")
    if mode == "nearest":
        nearest = _NEAREST[op.attribute("nearest_mode", "round_prefer_floor")](sources)
        return np.clip(nearest, 0, old - 1).astype(np.int64)[None], np.empty(0)
    squeeze = min(scale, 1) if op.attribute("antialias", 0) else 1
    reach = int(np.ceil((1 if mode == "linear" else 2) / squeeze))
    indices = np.floor(sources).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    d, a = abs(indices - sources) * squeeze, op.attribute("cubic_coeff_a", -0.75)
    cubic = np.where(
        d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4) * (d < 2)
    )
    weights = np.maximum(1 - d, 0) if mode == "linear" else cubic
    if op.attribute("exclude_outside", 0):
        weights *= (indices >= 0) & (indices < old)
    return np.clip(indices, 0, old - 1), weights / weights.sum(axis=0)
