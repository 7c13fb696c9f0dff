"""Whether the first axis of a model's inputs counts samples, or is one sample's, as time is."""

from collections.abc import Collection, Sequence

import numpy as np

from bitsweep.models.dynamic_shapes import DynamicShapes
from bitsweep.models.export_check import Forward
from bitsweep.results.model import TensorInfo
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import log

_TRIED_ROWS = 4
_LEAK, _QUANTIZED_LEAK = 1e-3, 0.2
"""The rows of a batch share a scale that is found at run time, and so move each other a little."""


def trial_input(name: str, dtype: str, shape: Sequence[int | str]) -> TensorInfo:
    """With a small size for each range."""
    limits = DynamicShapes.of({name: shape}, has_batch=False)
    small = {key: min(max(x.low, _TRIED_ROWS), x.high) for key, x in limits.ranges.items()}
    sizes = tuple(small[size] if isinstance(size, str) else size for size in limits.named[name])
    return TensorInfo(name=name, dtype=dtype, shape=sizes)


def is_batch(
    tensors: Sequence[TensorInfo],
    names: Collection[str],
    forward: Forward | None,
    is_quantized: bool = False,
) -> bool:
    """Of the first axis of the inputs with these `names`.

    An image's is. Any other is if `forward` is given, and treats each row alone.
    """
    asked = [tensor for tensor in tensors if tensor.name in names]
    samples = (x.model_copy(update={"shape": (1, *x.shape[1:])}) for x in asked)
    if any(sample.image_layouts for sample in samples):
        return True
    if forward is None or not all(tensor.shape[0] for tensor in asked):
        return False
    return not _rows_interact(forward, tensors, names, _QUANTIZED_LEAK if is_quantized else _LEAK)


def _rows_interact(
    forward: Forward, tensors: Sequence[TensorInfo], names: Collection[str], tolerance: float
) -> bool:
    """Whether the first or last row of the inputs with these `names` reaches the others' results.

    That is measured against its effect on its own result.
    """
    rng = np.random.default_rng(0)
    arrays = [
        np.asarray(rng.random(x.shape) if "float" in x.dtype else np.zeros(x.shape), x.dtype)
        for x in tensors
    ]
    varied = [x for x, tensor in zip(arrays, tensors, strict=True) if tensor.name in names]
    count = len(varied[0])
    try:
        before = [np.array(output) for output in forward(arrays)]
        for row in (0, -1):
            for array in varied:
                array[row] = 1 - array[row]
            after = [np.array(output) for output in forward(arrays)]
            pairs = zip(before, after, strict=True)
            if any(_spreads(old, new, row, count, tolerance) for old, new in pairs):
                return True
            before = after
    except BitsweepError as error:
        log.info("the first axis is taken for the batch, as generated inputs fail: %s", error)
    return False


def _spreads(old: np.ndarray, new: np.ndarray, row: int, count: int, tolerance: float) -> bool:
    """The rows may lie along any axis of an output, also merged with a later one."""
    if old.shape != new.shape or old.dtype.kind not in "biuf" or np.array_equal(old, new):
        return False
    change = np.nan_to_num(np.abs(old.astype(np.float64) - new))
    for axis in (axis for axis, size in enumerate(change.shape) if size % count == 0):
        by_row = np.moveaxis(change, axis, 0).reshape(count, -1).max(1)
        if np.delete(by_row, row).max() <= tolerance * by_row[row]:
            return False
    return True
