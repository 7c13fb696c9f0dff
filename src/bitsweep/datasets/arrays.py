"""An .npz of a model's inputs: an array for each, whose first axis counts the samples."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from bitsweep.errors import BitsweepError
from bitsweep.files import fingerprint
from bitsweep.models.info import TensorInfo


def read_arrays(path: str, tensors: Sequence[TensorInfo]) -> list[np.ndarray]:
    """For each input, [sample, *its shape]."""
    return _read(path, tuple(tensors), fingerprint(Path(path)))


@lru_cache(1)
def _read(path: str, tensors: tuple[TensorInfo, ...], _version: str) -> list[np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as file:
            names = [tensor.name for tensor in tensors]
            if len(file.files) == len(tensors) == 1:
                names = file.files
            if missing := [name for name in names if name not in file]:
                raise BitsweepError(
                    f"{path} has no array {missing[0]!r}, only {', '.join(file.files) or 'none'}. "
                    f"Name its arrays as the model's inputs: {', '.join(names)}."
                )
            arrays = [file[name] for name in names]
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BitsweepError(
            f"{path} is not a readable .npz of numbers. Write it with numpy.savez."
        ) from error
    samples = [_as_samples(path, *pair) for pair in zip(arrays, tensors, strict=True)]
    counts = {len(each) for each in samples}
    if len(counts - {1}) > 1 or 0 in counts:
        raise BitsweepError(f"The arrays in {path} hold {sorted(counts)} samples. Make them equal.")
    return [np.broadcast_to(each, (max(counts), *each.shape[1:])) for each in samples]


def _as_samples(path: str, array: np.ndarray, tensor: TensorInfo) -> np.ndarray:
    own = tensor.shape[1:] if tensor.shape[:1] == (1,) else tensor.shape
    if array.shape[1:] not in (own, tensor.shape) and array.shape not in (own, tensor.shape):
        wanted = ", ".join(["SAMPLES", *map(str, own)])
        raise BitsweepError(
            f"{path}: input {tensor.name!r} must be [{wanted}], not {list(array.shape)}."
        )
    with np.errstate(all="ignore"):
        converted = array.astype(tensor.dtype, copy=False) if array.dtype.kind in "biuf" else None
    is_rounded = converted is not None and array.dtype.kind == converted.dtype.kind == "f"
    if converted is None or not (is_rounded or np.array_equal(converted, array)):
        raise BitsweepError(
            f"{path}: input {tensor.name!r} must be {tensor.dtype}, not {array.dtype}."
        )
    return converted.reshape(-1, *tensor.shape)
