"""STFT and DFT as products with the Fourier basis.

This comes after quantization, as a spectrum's faint bins need more range than 8 bits have.
"""

import numpy as np
from onnx_ir import Value

from bitsweep.compiler.frontend.refusals import element_type, fixed_shape, refusal
from bitsweep.graph.rewriting import Match, array_of

LONGEST_TRANSFORM = 4096
"""The basis grows with the square of this."""


def rewrite_fourier(op: Match) -> Value:
    shape, is_short = fixed_shape(op, op.inputs[0]), op.node.op_type == "STFT"
    if not shape or any(operand.const_value is None for operand in op.inputs[1:] if operand):
        raise refusal(op.label, "its sizes and its window must be constants")
    length = (
        len(_window(op, shape)) if is_short else max(shape[_number(op, 2, -2)], _number(op, 1, 0))
    )
    if length > LONGEST_TRANSFORM:
        raise refusal(
            op.label, f"it transforms {length} points, and the limit is {LONGEST_TRANSFORM}"
        )
    return (_short_time if is_short else _whole)(op, shape, element_type(op, op.inputs[0]))


def _number(op: Match, index: int, default: int) -> int:
    return int(array_of(op.inputs[index]).item()) if op.inputs[index] else default


def _window(op: Match, shape: list[int]) -> np.ndarray:
    return array_of(op.inputs[2]) if op.inputs[2] else np.ones(_number(op, 3, shape[1]))


def _impulses(points: int, parts: int) -> np.ndarray:
    """A signal for each number of the input, which has one or two parts for a point."""
    return np.kron(np.eye(points), np.array([[1], [1j]])[:parts])


def _as_pairs(spectra: np.ndarray) -> np.ndarray:
    return np.stack([spectra.real, spectra.imag], -1).reshape(len(spectra), -1)


def _short_time(op: Match, shape: list[int], dtype: np.dtype) -> Value:
    """A convolution, whose channels are the samples from one frame's start to the next's."""
    batch, samples, parts = [*shape, 1][:3]
    step, window = _number(op, 1, 1), _window(op, shape)
    frames, taps = (samples - len(window)) // step + 1, -(-len(window) // step)
    bins = len(window) // 2 + 1 if op.attribute("onesided", 1) else len(window)
    basis = np.zeros((taps * step * parts, 2 * bins), dtype)
    spectra = np.fft.fft(_impulses(len(window), parts) * window)
    basis[: len(spectra)] = _as_pairs(spectra[:, :bins])
    weights = basis.reshape(taps, step * parts, -1).T
    steps = frames + taps - 1
    signal, spare = op("Reshape", op.inputs[0], [batch, -1]), steps * step - samples
    if spare > 0:
        signal = op("Pad", signal, [0, 0, 0, spare * parts])
    elif spare < 0:
        signal = op("Slice", signal, [0], [spare * parts], [1])
    rows = op("Reshape", signal, [batch, steps, -1])
    sums = op("Conv", op("Transpose", rows, perm=[0, 2, 1]), weights)
    return op("Reshape", op("Transpose", sums, perm=[0, 2, 1]), [batch, frames, bins, 2])


def _whole(op: Match, shape: list[int], dtype: np.dtype) -> Value:
    axis, last = _number(op, 2, -2) % len(shape), len(shape) - 1
    impulses, length = _impulses(shape[axis], shape[last]), _number(op, 1, 0) or None
    is_inverse, is_half = op.attribute("inverse", 0), op.attribute("onesided", 0)
    if is_inverse and is_half:
        basis, parts = np.fft.irfft(impulses, length), 1
    else:
        spectra = (np.fft.ifft if is_inverse else np.fft.fft)(impulses, length)
        bins = spectra.shape[1] // 2 + 1 if is_half else None
        basis, parts = _as_pairs(spectra[:, :bins]), 2
    others = [other for other in range(last) if other != axis]
    order = [*others, axis, last]
    rows = op("Reshape", op("Transpose", op.inputs[0], perm=order), [-1, len(basis)])
    product = op("MatMul", rows, basis.astype(dtype))
    result = op("Reshape", product, [*(shape[other] for other in others), -1, parts])
    return op("Transpose", result, perm=np.argsort(order).tolist())
