"""Respells Resize as gathers and weights, axis by axis. TVM's own misplaces many of its forms."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx

from bitsweep.models.editing import GraphEditor, attribute

_NEAREST: dict[bytes, Callable[[np.ndarray], np.ndarray]] = {
    b"round_prefer_floor": lambda x: np.ceil(x - 0.5),
    b"round_prefer_ceil": lambda x: np.floor(x + 0.5),
    b"floor": np.floor,
    b"ceil": np.ceil,
}


def respell_resize(
    editor: GraphEditor, node: onnx.NodeProto, shape: Sequence[int], dtype: np.dtype
) -> None:
    """Its scales or sizes must be constants."""
    value = node.input[0]
    for axis, scale, size in _changes(editor, node, shape):
        if (scale, size) == (1, shape[axis]):
            continue
        places, weights = _taps(node, _sources(node, shape[axis], size, scale), shape[axis], scale)
        terms = [
            editor.node(
                "Gather", [value, editor.constant(node.output[0], each)], node.output[0], axis=axis
            )
            for each in places
        ]
        value = terms[0]
        for index, (term, each) in enumerate(zip(terms, weights, strict=False)):
            along = each.reshape(-1, *[1] * (len(shape) - axis - 1)).astype(dtype)
            part = editor.node("Mul", [term, editor.constant(term, along)], term)
            value = editor.node("Add", [value, part], term) if index else part
    editor.finish_node(node, "Identity", [value])


def _changes(
    editor: GraphEditor, node: onnx.NodeProto, shape: Sequence[int]
) -> list[tuple[int, float, int]]:
    """Each axis, its scale and its new size."""
    axes = [axis % len(shape) for axis in attribute(node, "axes", range(len(shape)))]
    old = np.array([shape[axis] for axis in axes], np.float32)
    if any(node.input[3:]):
        sizes = editor.array(node.input[3])
        scales = sizes.astype(np.float32) / old
        if (policy := attribute(node, "keep_aspect_ratio_policy", b"stretch")) != b"stretch":
            scales[:] = scales.min() if policy == b"not_larger" else scales.max()
            sizes = np.floor(scales * old + 0.5)
    else:
        scales = editor.array(node.input[2])
        sizes = scales * old
    return list(zip(axes, scales.tolist(), map(int, sizes), strict=True))


def _sources(node: onnx.NodeProto, old: int, new: int, scale: float) -> np.ndarray:
    """Where each output lies in the input. float32 decides ties as ONNX Runtime does."""
    x, half = np.arange(new, dtype=np.float32), np.float32(0.5)
    mode = attribute(node, "coordinate_transformation_mode", b"half_pixel")
    if mode == b"asymmetric":
        return x / scale
    if mode == b"align_corners":
        return x * (old - 1) / max(new - 1, 1)
    if mode == b"tf_half_pixel_for_nn":
        return (x + half) / scale
    if mode == b"pytorch_half_pixel" and new == 1:
        return x
    offset = old / 2 * (1 - new / (old * scale)) if mode == b"half_pixel_symmetric" else 0
    return offset + (x + half) / scale - half


def _taps(
    node: onnx.NodeProto, sources: np.ndarray, old: int, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """The input places that each output reads, [tap][output], and their weights if it blends."""
    mode = attribute(node, "mode", b"nearest")
    if mode == b"nearest":
        nearest = _NEAREST[attribute(node, "nearest_mode", b"round_prefer_floor")](sources)
        return np.clip(nearest, 0, old - 1).astype(np.int64)[None], np.empty(0)
    squeeze = min(scale, 1) if attribute(node, "antialias", 0) else 1
    reach = int(np.ceil((1 if mode == b"linear" else 2) / squeeze))
    places = np.floor(sources).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    d, a = abs(places - sources) * squeeze, attribute(node, "cubic_coeff_a", -0.75)
    cubic = np.where(
        d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4) * (d < 2)
    )
    weights = np.maximum(1 - d, 0) if mode == b"linear" else cubic
    if attribute(node, "exclude_outside", 0):
        weights *= (places >= 0) & (places < old)
    return np.clip(places, 0, old - 1), weights / weights.sum(axis=0)
