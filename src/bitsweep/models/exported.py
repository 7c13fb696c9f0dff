"""A model in normal form, with what is needed to check it against its source."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import onnx

from bitsweep.models.dynamic_shapes import DynamicShapes
from bitsweep.models.export_check import Batch, Forward
from bitsweep.models.size_search import Sizes, SizeSpace
from bitsweep.results.model import ModelInfo
from bitsweep.support.numerics import FLOAT_TOLERANCE


class Samples(Protocol):
    """What export needs of the inputs that check a model."""

    dataset: str

    @property
    def is_random(self) -> bool: ...

    def __len__(self) -> int: ...

    def at_optimal_shapes(self) -> "Samples": ...

    def batch_of(self, indices: Iterable[int]) -> Batch: ...

    def batches(self) -> Iterator[tuple[Batch, int]]: ...


Draw = Callable[[ModelInfo, str | None], Samples]
"""From what is known of a model, and its tokenizer, to the inputs that check it."""


@dataclass
class Exported:
    """`forward` runs the source, and `facts` are what only the source knows for ModelInfo.

    For a file that came quantized, `forward` runs its QDQ form, and `original` is the file itself.
    `suspects` gives sizes to try, at which a module may take another way than it `was_traced_for`.
    """

    normal: onnx.ModelProto
    forward: Forward
    tolerance: float = FLOAT_TOLERANCE
    facts: dict[str, Any] = field(default_factory=dict)
    tokenizer: str | None = None
    fixed_batch: int | None = None
    original: onnx.ModelProto | None = None
    sizes: DynamicShapes = field(default_factory=lambda: DynamicShapes({}, {}))
    suspects: Callable[[SizeSpace], Iterable[Sizes]] = lambda _: ()
    was_traced_for: Callable[[Sizes], bool] = lambda _: True


def batch_of(inputs: Samples, size: int) -> Batch:
    return inputs.batch_of(index % len(inputs) for index in range(size))


def sample_shape(shape: tuple[int, ...], batch: int) -> tuple[int, ...]:
    return (1, *shape[1:]) if shape[:1] == (batch,) else shape
