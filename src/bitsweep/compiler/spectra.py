"""Respells STFT and DFT as products with the Fourier basis.

This comes after quantization, as a spectrum's faint bins need more range than 8 bits have.
"""

from __future__ import annotations

import numpy as np
import onnx

from bitsweep.models.editing import GraphEditor, attribute

FOURIER = ("STFT", "DFT")
LONGEST_TRANSFORM = 4096
"""The basis grows with the square of this."""


def fourier_problem(editor: GraphEditor, node: onnx.NodeProto, shape: list[int]) -> str | None:
    if not shape or not all(name in editor.constants for name in node.input[1:] if name):
        return "its sizes and its window must be constants"
    if node.op_type == "STFT":
        length = len(_window(editor, node, shape))
    else:
        size = shape[_number(editor, node, 2, -2)]
        length = max(size, _number(editor, node, 1, size))
    if length > LONGEST_TRANSFORM:
        return f"it transforms {length} points, and the limit is {LONGEST_TRANSFORM}"
    return None


def respell_fourier(
    editor: GraphEditor, node: onnx.NodeProto, shape: list[int], dtype: np.dtype
) -> None:
    (_short_time if node.op_type == "STFT" else _whole)(editor, node, shape, dtype)


def _number(editor: GraphEditor, node: onnx.NodeProto, index: int, default: int) -> int:
    name = "".join(node.input[index : index + 1])
    return int(editor.array(name).item()) if name else default


def _window(editor: GraphEditor, node: onnx.NodeProto, shape: list[int]) -> np.ndarray:
    name = "".join(node.input[2:3])
    return editor.array(name) if name else np.ones(_number(editor, node, 3, shape[1]))


def _impulses(points: int, parts: int) -> np.ndarray:
    """A signal for each number of the input, which has one or two parts for a point."""
    return np.kron(np.eye(points), np.array([[1], [1j]])[:parts])


def _as_pairs(spectra: np.ndarray) -> np.ndarray:
    return np.stack([spectra.real, spectra.imag], -1).reshape(len(spectra), -1)


def _op(editor: GraphEditor, operator: str, source: str, *lists: list[int]) -> str:
    operands = [editor.constant(source, np.array(each, np.int64)) for each in lists]
    return editor.node(operator, [source, *operands], source)


def _short_time(
    editor: GraphEditor, node: onnx.NodeProto, shape: list[int], dtype: np.dtype
) -> None:
    """A convolution, whose channels are the samples from one frame's start to the next's."""
    batch, samples, parts = [*shape, 1][:3]
    step, window = _number(editor, node, 1, 1), _window(editor, node, shape)
    frames, taps = (samples - len(window)) // step + 1, -(-len(window) // step)
    bins = len(window) // 2 + 1 if attribute(node, "onesided", 1) else len(window)
    basis = np.zeros((taps * step * parts, 2 * bins), dtype)
    spectra = np.fft.fft(_impulses(len(window), parts) * window)
    basis[: len(spectra)] = _as_pairs(spectra[:, :bins])
    weights = editor.constant(node.output[0], basis.reshape(taps, step * parts, -1).T)
    steps = frames + taps - 1
    signal, spare = _op(editor, "Reshape", node.input[0], [batch, -1]), steps * step - samples
    if spare > 0:
        signal = _op(editor, "Pad", signal, [0, 0, 0, spare * parts])
    elif spare < 0:
        signal = _op(editor, "Slice", signal, [0], [spare * parts], [1])
    rows = _op(editor, "Reshape", signal, [batch, steps, -1])
    columns = editor.node("Transpose", [rows], rows, perm=[0, 2, 1])
    sums = editor.node("Conv", [columns, weights], node.output[0])
    result = editor.node("Transpose", [sums], sums, perm=[0, 2, 1])
    sizes = editor.constant(result, np.array([batch, frames, bins, 2]))
    editor.finish_node(node, "Reshape", [result, sizes])


def _whole(editor: GraphEditor, node: onnx.NodeProto, shape: list[int], dtype: np.dtype) -> None:
    axis, last = _number(editor, node, 2, -2) % len(shape), len(shape) - 1
    impulses, length = _impulses(shape[axis], shape[last]), _number(editor, node, 1, 0) or None
    is_inverse, is_half = attribute(node, "inverse", 0), attribute(node, "onesided", 0)
    if is_inverse and is_half:
        basis, parts = np.fft.irfft(impulses, length), 1
    else:
        spectra = (np.fft.ifft if is_inverse else np.fft.fft)(impulses, length)
        bins = spectra.shape[1] // 2 + 1 if is_half else None
        basis, parts = _as_pairs(spectra[:, :bins]), 2
    others = [each for each in range(last) if each != axis]
    order = [*others, axis, last]
    moved = editor.node("Transpose", node.input[:1], node.output[0], perm=order)
    factors = [
        _op(editor, "Reshape", moved, [-1, len(basis)]),
        editor.constant(node.output[0], basis.astype(dtype)),
    ]
    product = editor.node("MatMul", factors, node.output[0])
    result = _op(editor, "Reshape", product, [*(shape[each] for each in others), -1, parts])
    editor.finish_node(node, "Transpose", [result], perm=np.argsort(order).tolist())
