"""A library's outputs in `bitsweep predict`: each input's, printed as plain values or saved."""

import zipfile
from collections.abc import Iterable, Sequence
from math import prod
from pathlib import Path

import numpy as np

from bitsweep.data.inputs import Inputs
from bitsweep.results.model import ModelInfo
from bitsweep.support.owned_files import writing_owned
from bitsweep.tasks.decoding import SampleOutputs

Batch = tuple[list[np.ndarray], int]
"""Its arrays, and how many of their rows count."""
_TOP, _MOST_PRINTED = 5, 32


def is_printable(model: ModelInfo) -> bool:
    return bool(model.classes) or all(
        prod(output.shape) <= _MOST_PRINTED for output in model.outputs
    )


def save_outputs(model: ModelInfo, results: Sequence[Batch], batch: int, path: Path) -> None:
    """An output whose shape differs between samples becomes one array for each of them."""
    arrays = {}
    for index, info in enumerate(model.outputs):
        # An output without a batch axis is the same for every sample of its batch.
        has_rows = info.shape[:1] == (1,) and all(
            outputs[index].shape[:1] == (batch,) for outputs, _ in results
        )
        samples = [
            outputs[index][row] if has_rows else outputs[index]
            for outputs, count in results
            for row in range(count)
        ]
        if len({array.shape for array in samples}) == 1:
            arrays[info.name] = np.stack(samples)
        else:
            arrays |= {f"{info.name}_{number}": array for number, array in enumerate(samples)}
    # numpy.savez would take an output that is called `file` for its own argument.
    with writing_owned(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)
    shapes = [f"{name} {list(array.shape)}" for name, array in arrays.items()]
    if len(shapes) > _MOST_PRINTED:
        shapes[_MOST_PRINTED:] = [f"and {len(shapes) - _MOST_PRINTED} more"]
    print(f"{path}: {', '.join(shapes)}")


def print_outputs(inputs: Inputs, samples: Iterable[SampleOutputs]) -> None:
    names = inputs.model.class_names
    for title, sample in zip(inputs.names, samples, strict=True):
        print(title)
        for info, values in zip(inputs.model.outputs, sample.outputs, strict=True):
            _print_values(info.name, values.ravel(), names if info.scores == len(names) else ())


def _number_text(value: np.generic) -> str:
    return f"{value:.6g}" if value.dtype.kind == "f" else str(value)


def _print_values(name: str, values: np.ndarray, labels: Sequence[str]) -> None:
    if labels:
        parts = [f"{_number_text(values[index])} {labels[index]}" for index in _highest(values)]
    elif values.size <= _MOST_PRINTED:
        parts = list(map(_number_text, values))
    else:
        name = f"{name}, the highest of {values.size} values"
        parts = [f"{_number_text(values[index])} at {index}" for index in _highest(values)]
    print(f"  {name}: {', '.join(parts)}")


def _highest(values: np.ndarray) -> list[int]:
    return list(map(int, np.argsort(-values.astype(np.float64), kind="stable")[:_TOP]))
