"""Which positions of an output stand for an input's padding, where nothing reads it."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from bitsweep.data.inputs import Inputs
from bitsweep.results.model import ModelInfo, TensorInfo
from bitsweep.tasks.task import Arrays, one_input

SPAN_END = re.compile("(?<![a-z])(start|end)(?![a-z])", re.IGNORECASE)
"""The names of outputs with one score for each token, of which the best is the answer."""
_FEWEST_SAMPLES_A_FRAME = 32


def real_positions(inputs: Inputs, indices: Sequence[int], given: Arrays) -> np.ndarray | None:
    """[input][token or sample], if the inputs can be padded. A waveform is padded with silence."""
    real = inputs.real_tokens(indices, given)
    if real is None and _takes_samples(inputs.model):
        sounds = given[0][: len(indices), ::-1] != 0
        return np.asarray(np.logical_or.accumulate(sounds, axis=1)[:, ::-1])
    return real


def _takes_samples(model: ModelInfo) -> bool:
    return len(model.inputs[0].shape) == 2 and model.inputs[0].dtype.startswith("float")


def token_axis(model: ModelInfo, output: TensorInfo) -> int | None:
    """The axis that has a position for each token of the input, or for each frame of a sound."""
    given, shape = model.inputs[0].shape, output.shape
    if len(given) != 2 or shape[:1] != (1,) or output.is_sized_by_values:
        return None
    if _takes_samples(model):
        return 1 if len(shape) == 3 and shape[1] * _FEWEST_SAMPLES_A_FRAME <= given[1] else None
    # A vector may have as many classes or dimensions as the input has tokens.
    if len(shape) == 2 and not (output.open_axes or output.holds_labels):
        return 1 if SPAN_END.search(output.name) and shape == given else None
    axes = output.open_axes or range(1, min(len(shape), 3))
    return next((axis for axis in axes if shape[axis] == given[1]), None)


def without_padding(
    model: ModelInfo, outputs: Arrays, row: int, real: np.ndarray | None
) -> list[np.ndarray]:
    """The outputs of one input of a batch, whose `real` positions these are."""
    arrays = one_input(model.outputs, outputs, row)
    if real is None or real[row].all() or not real[row].any():
        return arrays
    for index, (tensor, array) in enumerate(zip(model.outputs, arrays, strict=True)):
        if (axis := token_axis(model, tensor)) is not None:
            arrays[index] = array.compress(_at_positions(real, array.shape[axis])[row], axis)
    return arrays


def padding_zeroed(
    model: ModelInfo, outputs: Mapping[str, np.ndarray], real: np.ndarray | None
) -> list[np.ndarray]:
    """A batch's outputs, which are given by name, with their shapes kept."""
    zeroed = dict(outputs)
    for tensor in model.outputs:
        axis = token_axis(model, tensor)
        if real is not None and axis is not None and tensor.name in outputs:
            array = outputs[tensor.name]
            others = [other for other in range(1, array.ndim) if other != axis]
            is_real = np.expand_dims(_at_positions(real, array.shape[axis]), others)
            zeroed[tensor.name] = np.where(is_real, array, 0)
    return list(zeroed.values())


def _at_positions(real: np.ndarray, count: int) -> np.ndarray:
    """A frame is real if its first sample is."""
    return np.asarray(real[:, np.arange(count) * real.shape[1] // max(count, 1)])
