"""What `bitsweep predict` makes of a library's outputs: classes, plain values, or an .npz."""

import zipfile
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from pathlib import Path

import numpy as np

from bitsweep.data.images.classes import class_names
from bitsweep.data.inputs import Inputs
from bitsweep.results.model import ModelInfo
from bitsweep.results.preprocessing import Preprocessing
from bitsweep.support.files import atomically
from bitsweep.tasks.class_evidence import is_known_classifier

Batch = tuple[list[np.ndarray], int]
"""Its arrays, and how many of their rows count."""
Batches = Iterable[Batch]
_TOP, _MOST_PRINTED = 5, 32


def is_printable(model: ModelInfo) -> bool:
    return bool(model.classes) or all(prod(each.shape) <= _MOST_PRINTED for each in model.outputs)


def samples_of(results: Batches, batch: int) -> Iterator[list[np.ndarray]]:
    """Each input's outputs, as if it had been a batch of its own."""
    for outputs, count in results:
        for row in range(count):
            yield [each[row : row + 1] if each.shape[:1] == (batch,) else each for each in outputs]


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
        if len({each.shape for each in samples}) == 1:
            arrays[info.name] = np.stack(samples)
        else:
            arrays |= {f"{info.name}_{number}": each for number, each in enumerate(samples)}
    # numpy.savez would take an output that is called `file` for its own argument.
    with atomically(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)
    shapes = [f"{name} {list(each.shape)}" for name, each in arrays.items()]
    more = [f"and {len(shapes) - _MOST_PRINTED} more"] * (len(shapes) > _MOST_PRINTED)
    print(f"{path}: {', '.join(shapes[:_MOST_PRINTED] + more)}")


def print_outputs(
    model: ModelInfo, how: Preprocessing | None, titles: Sequence[str], results: Batches, batch: int
) -> None:
    known, names = Inputs(model=model, dataset="", preprocessing=how), list(model.class_names)
    if known.has_imagenet_order:
        names = ["background"] * model.first_class(how or Preprocessing()) + class_names()
    has_classes = is_known_classifier(known)
    for title, outputs in zip(titles, samples_of(results, batch), strict=True):
        print(title)
        if has_classes:
            _print_classes(outputs[model.answer_output].ravel(), names)
            continue
        for info, values in zip(model.outputs, outputs, strict=True):
            _print_values(info.name, values.ravel(), names if info.scores == len(names) else ())


def _print_classes(scores: np.ndarray, names: Sequence[str]) -> None:
    def name(index: int) -> str:
        return names[index] if 0 <= index < len(names) else f"class {index}"

    if not np.all(scores < np.inf):
        print("  no class, as its scores hold NaN or infinity")
    elif scores.size == 1:
        print(f"  {name(int(scores[0]))}")
    else:
        scores = scores.astype(np.float64)
        if scores.min() < 0 or abs(scores.sum() - 1) > 0.01:
            scores = np.exp(scores - np.logaddexp.reduce(scores))
        for index in _highest(scores):
            print(f"  {scores[index]:6.1%}  {name(index)}")


def _print_values(name: str, values: np.ndarray, labels: Sequence[str]) -> None:
    def text(value: np.generic) -> str:
        return f"{value:.6g}" if values.dtype.kind == "f" else str(value)

    if labels:
        parts = [f"{text(values[index])} {labels[index]}" for index in _highest(values)]
    elif values.size <= _MOST_PRINTED:
        parts = list(map(text, values))
    else:
        name = f"{name}, the highest of {values.size} values"
        parts = [f"{text(values[index])} at {index}" for index in _highest(values)]
    print(f"  {name}: {', '.join(parts)}")


def _highest(values: np.ndarray) -> list[int]:
    return list(map(int, np.argsort(-values.astype(np.float64), kind="stable")[:_TOP]))
