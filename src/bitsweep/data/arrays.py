"""An .npz of a model's inputs: an array for each, whose first axis counts the samples."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from bitsweep.results.model import ModelInfo, TensorInfo
from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import fingerprint

_LABELS = ("label", "labels", "y", "target", "targets")


def is_npz(path: str) -> bool:
    return Path(path).suffix.lower() == ".npz"


def describe_arrays(model: ModelInfo) -> str:
    """What an .npz for this model must hold."""
    return ", ".join(f"{tensor.name} {tensor.dtype}{list(tensor.shape)}" for tensor in model.inputs)


def read_arrays(path: str, tensors: Sequence[TensorInfo]) -> list[np.ndarray]:
    """For each input, [sample, *its shape]."""
    return _read(path, tuple(tensors), fingerprint(Path(path)))


def read_labels(path: str, model: ModelInfo, count: int) -> tuple[np.ndarray | None, list[str]]:
    """The class of each of `count` samples, if an array gives it, and notes on unused arrays."""
    with _opened(path) as file:
        inputs = _input_names(file.files, model.inputs)
        others = [name for name in file.files if name not in inputs]
        named = [name for name in others if name.lower() in _LABELS]
        labels, notes = None, []
        if len(named) == 1:
            others.remove(named[0])
            try:
                labels = _as_labels(np.asarray(file[named[0]]), count, model.classes)
            except ValueError as error:
                notes.append(f"the labels in the array {named[0]!r} are not used: {error}")
    if others:
        names = ", ".join(map(repr, others))
        notes.append(f"arrays that are used neither as inputs nor as labels: {names}")
    return labels, notes


def read_raw_labels(path: str, model: ModelInfo) -> np.ndarray | None:
    """The array of labels as it is, whatever they mean."""
    with _opened(path) as file:
        inputs = _input_names(file.files, model.inputs)
        named = [name for name in file.files if name not in inputs and name.lower() in _LABELS]
        labels = np.asarray(file[named[0]]) if named else None
    if len(named) > 1:
        raise BitsweepError(f"{path} has labels in both {named[0]!r} and {named[1]!r}. Keep one.")
    count = len(read_arrays(path, model.inputs)[0])
    if labels is not None and labels.shape[:1] != (count,):
        raise BitsweepError(
            f"{path}: the array {named[0]!r} is {list(labels.shape)}. Give it one row for each of "
            f"the {count} samples."
        )
    return labels


def _as_labels(array: np.ndarray, count: int, classes: int | None) -> np.ndarray:
    if not classes:
        raise ValueError("the model gives no classes")
    is_numbers = array.dtype.kind in "biuf"
    if is_numbers and array.shape == (count, classes) and _is_one_hot(array):
        return array.argmax(1)
    if not is_numbers or array.shape not in ((count,), (count, 1)):
        raise ValueError(f"they must be {count} class numbers, one for each sample")
    if not np.isin(array, np.arange(classes)).all():
        raise ValueError(f"they must be whole numbers from 0 to {classes - 1}")
    return array.ravel().astype(np.int64)


def _is_one_hot(array: np.ndarray) -> bool:
    return bool(np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all())


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        with np.load(path, allow_pickle=False) as file:
            yield file
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BitsweepError(
            f"{path} is not a readable .npz of numbers. Write it with numpy.savez."
        ) from error
    except MemoryError as error:
        raise BitsweepError(f"{path} does not fit in memory. Save fewer samples.") from error


def _input_names(present: Sequence[str], tensors: Sequence[TensorInfo]) -> list[str]:
    """A model's only input may have any name, if nothing else could be meant."""
    names = [tensor.name for tensor in tensors]
    candidates = [name for name in present if name.lower() not in _LABELS] or list(present)
    return candidates if len(names) == len(candidates) == 1 and names[0] not in present else names


@lru_cache(1)
def _read(path: str, tensors: tuple[TensorInfo, ...], _version: str) -> list[np.ndarray]:
    with _opened(path) as file:
        names = _input_names(file.files, tensors)
        if missing := [name for name in names if name not in file]:
            raise BitsweepError(
                f"{path} has no array {missing[0]!r}, only {', '.join(file.files) or 'none'}. "
                f"Name its arrays as the model's inputs: {', '.join(names)}."
            )
        arrays = [np.asarray(file[name]) for name in names]
    samples = [_as_samples(path, *pair) for pair in zip(arrays, tensors, strict=True)]
    counts = {len(array) for array in samples}
    if len(counts - {1}) > 1 or 0 in counts:
        raise BitsweepError(f"The arrays in {path} hold {sorted(counts)} samples. Make them equal.")
    return [np.broadcast_to(array, (max(counts), *array.shape[1:])) for array in samples]


def _is_additive_mask(array: np.ndarray) -> bool:
    return bool(np.isin(array, (0, -np.inf)).all())


def _as_samples(path: str, array: np.ndarray, tensor: TensorInfo) -> np.ndarray:
    # An axis with a range may have any one size. The library checks it.
    given = (0,) * len(tensor.shape) + array.shape
    axes = enumerate(zip(tensor.shape, given[len(given) - len(tensor.shape) :], strict=True))
    shape = tuple(theirs or ours if i in tensor.open_axes else ours for i, (ours, theirs) in axes)
    tensor = tensor.model_copy(update={"shape": shape})
    unbatched = tensor.shape[1:] if tensor.shape[:1] == (1,) else tensor.shape
    where = f"{path}: input {tensor.name!r}"
    if array.shape[1:] not in (unbatched, tensor.shape) and array.shape not in (
        unbatched,
        tensor.shape,
    ):
        wanted = ", ".join(["SAMPLES", *map(str, unbatched)])
        raise BitsweepError(f"{where} must be [{wanted}], not {list(array.shape)}.")
    if array.dtype.kind not in "biuf":
        raise BitsweepError(f"{where} must be {tensor.dtype}, not {array.dtype}.")
    count = 1 if array.shape in (unbatched, tensor.shape) else len(array)
    array = array.reshape(count, *tensor.shape)
    with np.errstate(all="ignore"):
        converted = array.astype(tensor.dtype, copy=False)
    if converted.dtype.kind == "f":
        fits = np.isfinite(converted)
        if not fits.all() and _is_additive_mask(array):
            return converted
    else:
        fits = converted == array
    if not fits.all():
        first = np.unravel_index(np.argmin(fits), fits.shape)
        finite = "finite " if converted.dtype.kind == "f" else ""
        raise BitsweepError(
            f"{where} must be {finite}{tensor.dtype}, but sample {first[0]} holds "
            f"{str(array[first]).replace('nan', 'NaN')}. Correct or remove such samples."
        )
    return converted
