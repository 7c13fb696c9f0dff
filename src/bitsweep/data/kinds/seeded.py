"""Seeded random samples, for a model that no data set fits."""

from collections.abc import Sequence

import numpy as np

from bitsweep.data.annotated.draw import takes_annotations
from bitsweep.data.images.image_set import digest_of
from bitsweep.data.kinds.kind import DrawRequest, SampleKind
from bitsweep.data.samples import Samples
from bitsweep.results.inputs import InputList
from bitsweep.results.model import ModelInfo, TensorInfo
from bitsweep.support.errors import BitsweepError

_DEFAULT_COUNT = 128
_FIRST_SEEDS = {"check": 1 << 28, "calibration": 2 << 28, "evaluation": 3 << 28}
_NOTE = "takes no image and was given no .npz, so its inputs are seeded random numbers"


class SeededSamples(Samples):
    """The items are the seeds."""

    is_random = True

    kind: str = "seeded"
    items: tuple[int, ...] = ()

    def names(self) -> list[str]:
        return [f"seed {seed}" for seed in self.items]

    def encode(self, model: ModelInfo, indices: Sequence[int]) -> list[list[np.ndarray]]:
        return [random_sample(model.inputs, self.items[index]) for index in indices]


class SeededKind(SampleKind):
    form, samples = "seeds", SeededSamples

    def fits(self, request: DrawRequest) -> bool:
        return True

    def draw(self, request: DrawRequest) -> InputList:
        model, split, task = request.model, request.split, request.stated_task
        if task and takes_annotations(task):
            shapes = ", ".join(f"{tensor.name} {list(tensor.shape)}" for tensor in model.inputs)
            raise BitsweepError(
                f"The task {task.name} needs a model that takes one image, and this one takes "
                f"{shapes}."
            )
        first = _FIRST_SEEDS[split.name] + (split.seed << 32)
        seeds = tuple(range(first, first + (split.count or _DEFAULT_COUNT)))
        return InputList(
            model=model,
            samples=SeededSamples(items=seeds),
            dataset="seeded random inputs",
            notes=(_NOTE,),
            digest=digest_of([*seeds, *model.inputs]),
        )


def random_sample(inputs: Sequence[TensorInfo], seed: int) -> list[np.ndarray]:
    """Indices span their table. Other integers are 0 or 1, as in a mask, and floats are normal."""
    rng = np.random.default_rng(seed)
    arrays = []
    for tensor in inputs:
        is_real = np.issubdtype(tensor.dtype, np.floating) and not tensor.span
        shape = tensor.shape
        values = rng.standard_normal(shape) if is_real else rng.integers(0, _span(tensor), shape)
        arrays.append(np.asarray(values, tensor.dtype))
    return arrays


def _span(tensor: TensorInfo) -> int:
    kind = np.dtype(tensor.dtype)
    if not tensor.span or kind.kind == "b":
        return min(tensor.span or 2, 2)
    most = 2 ** (np.finfo(kind).nmant + 1) if kind.kind == "f" else int(np.iinfo(kind).max) + 1
    return min(tensor.span, most)
