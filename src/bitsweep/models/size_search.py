"""Tries a model at sizes throughout its ranges, and narrows them to where it is right."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, product
from typing import Protocol

import numpy as np
import onnx

from bitsweep.graph.external import is_large_in_floats
from bitsweep.graph.onnx_file import declared_shape
from bitsweep.results.decoder import LENGTH_AXIS, Decoder
from bitsweep.results.model import BATCH_AXIS, ModelInfo, SizeRange
from bitsweep.support.errors import BitsweepError

Sizes = dict[str, int]
"""A size for each range, by its name."""

_LEAST_GROWTH, _GROWTH_WEIGHTS = 16, 2**28
"""Several ranges are tried high together up to this `growth`: more in a small model."""
_MOST_WEIGHT_READS, _MOST_SCORES = 2**36, 2**26
"""In one run of a language model's file: its weights times the tokens, and one tensor's values."""
_MOST_HELD_SCORES = 2**28
"""Of any other attention. ONNX Runtime and torch hold several such tensors at once."""
_ASSUMED_HEADS = 16
"""For a graph whose shapes do not show them."""
_MOST_SCANNED = 2**20
_MOST_PIECES = 4


class Batched(Protocol):
    def __len__(self) -> int: ...

    def batch_of(self, indices: Iterable[int]) -> list[np.ndarray]: ...


@dataclass(frozen=True)
class SizeSpace:
    """`axes` are each input's dynamic ones but the batch, which is `batch` unless it has a range.

    A range that is too long to run is tried only up to its `reach`. A model that `is_slow` is
    tried only at the ends.
    """

    ranges: Mapping[str, SizeRange]
    axes: Sequence[Mapping[int, str]]
    batch: int
    most_growth: int = _LEAST_GROWTH
    reach: Mapping[str, int] = field(default_factory=dict)
    is_slow: bool = False

    @staticmethod
    def of(info: ModelInfo, model: onnx.ModelProto, batch: int) -> "SizeSpace":
        ranges, reach = dict(info.ranges), {}
        weights = 1 + sum(math.prod(tensor.dims) for tensor in model.graph.initializer)
        if BATCH_AXIS in ranges:
            ranges[BATCH_AXIS] = ranges[BATCH_AXIS].model_copy(update={"usual": batch})
        if (decoder := Decoder.of(model)) and LENGTH_AXIS in ranges:
            # The file has no cache, so it holds every pair's score and every token's logits.
            affordable = min(
                _MOST_WEIGHT_READS // weights // batch,
                _MOST_SCORES // decoder.vocabulary // batch,
                math.isqrt(_MOST_SCORES // decoder.heads // batch),
            )
            reach[LENGTH_AXIS] = max(affordable, ranges[LENGTH_AXIS].usual)
        elif ranges.keys() - {BATCH_AXIS} and (heads := _attention_heads(model)):
            longest = math.isqrt(_MOST_HELD_SCORES // heads // batch)
            reach = {x: max(longest, ranges[x].usual) for x in ranges.keys() - {BATCH_AXIS}}
        axes = [tensor.open_axes for tensor in info.inputs]
        most_growth = max(_LEAST_GROWTH, _GROWTH_WEIGHTS // weights)
        return SizeSpace(ranges, axes, batch, most_growth, reach, is_large_in_floats(model))

    @property
    def optimal(self) -> Sizes:
        return {name: limits.usual for name, limits in self.ranges.items()}

    @property
    def lowest(self) -> Sizes:
        return {name: limits.low for name, limits in self.ranges.items()}

    @property
    def highest(self) -> Sizes:
        """Within reach."""
        return {
            name: min(limits.high, self.reach.get(name, limits.high))
            for name, limits in self.ranges.items()
        }

    def growth(self, sizes: Sizes) -> float:
        """How many times the work at the optimal sizes it is."""
        return math.prod(sizes[name] / optimal for name, optimal in self.optimal.items())

    def spread(self) -> Iterator[Sizes]:
        """Each range's ends and a size on either side of the optimal one, and then the corners."""
        optimal, lowest, highest = self.optimal, self.lowest, self.highest
        for name in self.ranges:
            for end in (lowest[name], highest[name]):
                # An odd size leaves a remainder in every kernel's tiles.
                between = math.isqrt(optimal[name] * end) | 1
                if min(optimal[name], end) < between < max(optimal[name], end) and not self.is_slow:
                    yield optimal | {name: between}
                yield optimal | {name: end}
        yield lowest
        yield from (lowest | {name: highest[name]} for name in self.ranges)
        corner = dict(highest)
        while sum(corner[name] > optimal[name] for name in corner) > 1:
            if self.growth(corner) <= self.most_growth:
                yield corner
                return
            name = max(corner, key=lambda name: corner[name] / optimal[name])
            corner[name] = max(corner[name] // 2, optimal[name])

    def scan(self) -> Iterator[Sizes]:
        """All combinations or, of too many, all sizes of each range with the others held."""
        spans = {name: range(x.low, x.high + 1) for name, x in self.ranges.items()}
        if math.prod(map(len, spans.values())) <= _MOST_SCANNED:
            yield from (dict(zip(spans, sizes, strict=True)) for sizes in product(*spans.values()))
            return
        for held, name in product((self.optimal, self.lowest, self.highest), spans):
            step = 1 + len(spans[name]) // _MOST_SCANNED
            yield from (held | {name: size} for size in spans[name][::step])

    def inputs_at(self, samples: Batched, sizes: Sizes) -> list[np.ndarray]:
        """Along a dynamic axis, one sample follows another until it is long enough."""
        rows = range(sizes.get(BATCH_AXIS, self.batch))
        count = min(len(samples), _MOST_PIECES) if any(self.axes) else 1
        batches = [
            samples.batch_of((first + row) % len(samples) for row in rows) for first in range(count)
        ]
        return [
            _joined(pieces, {axis: sizes[name] for axis, name in axes.items()})
            for axes, *pieces in zip(self.axes, *batches, strict=True)
        ]

    def moved_to(self, sizes: Sizes) -> "SizeSpace":
        ranges = {
            name: limits.model_copy(update={"usual": sizes[name]})
            for name, limits in self.ranges.items()
        }
        return replace(self, ranges=ranges)

    def cut(self, right: Sizes, wrong: Sizes) -> "SizeSpace":
        """Ends one range between two neighbours."""
        name = next(name for name in right if right[name] != wrong[name])
        end = "high" if wrong[name] > right[name] else "low"
        shorter = self.ranges[name].model_copy(update={end: right[name]})
        return replace(self, ranges={**self.ranges, name: shorter})


def _attention_heads(model: onnx.ModelProto) -> int:
    """The most in a softmax over pairs of dynamic dimensions, or 0 if there is none."""
    scores = {node.input[0] for node in model.graph.node if node.op_type == "Softmax"}
    shapes = [declared_shape(value) for value in model.graph.value_info if value.name in scores]
    paired = (shape for shape in shapes if shape[2:] and shape[-2:] == [None, None])
    heads = ([size or _ASSUMED_HEADS for size in shape[1:-2] or shape[:1]] for shape in paired)
    return max(map(math.prod, heads), default=0)


def _joined(pieces: Sequence[np.ndarray], sizes: Mapping[int, int]) -> np.ndarray:
    for axis, size in sizes.items():
        pieces = [np.concatenate(pieces, axis).take(range(size), axis, mode="wrap")]
    return pieces[0]


def boundary(
    right: Sizes, wrong: Sizes, is_wrong: Callable[[Sizes], object]
) -> tuple[Sizes, Sizes]:
    """Bisects the way between them, to two that differ by one in one size."""
    while apart := [name for name in right if abs(right[name] - wrong[name]) > 1]:
        middle = right | {name: (right[name] + wrong[name]) // 2 for name in apart}
        right, wrong = (right, middle) if is_wrong(middle) else (middle, wrong)
    for name in list(right):
        step = right | {name: wrong[name]}
        if is_wrong(step):
            break
        right = step
    return right, step


@dataclass(frozen=True)
class SizeFault:
    """The model is right in the `working` ranges, where there are any, and wrong at `sizes`."""

    sizes: Sizes
    cause: BitsweepError
    working: Mapping[str, SizeRange] | None


class SizeSearch:
    """`check` raises if the model is wrong at some sizes. `suspects` gives further ones to try."""

    def __init__(
        self,
        space: SizeSpace,
        check: Callable[[Sizes], None],
        suspects: Callable[[SizeSpace], Iterable[Sizes]] = lambda _: (),
    ) -> None:
        self._space, self._check, self._suspects = space, check, suspects
        self._tried: dict[tuple[int, ...], BitsweepError | None] = {}

    def require_right(self) -> None:
        """For a model that is known to be right at its optimal sizes."""
        if fault := self.fault():
            raise self._error(fault) from fault.cause

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Around work at the optimal sizes: an error that other sizes avoid names their range."""
        try:
            yield
        except BitsweepError:
            optimal = self._space.optimal
            if optimal and self._error_at(optimal) and (fault := self.fault()) and fault.working:
                raise self._error(fault) from fault.cause
            raise

    def fault(self) -> SizeFault | None:
        """The ranges that it gives have passed the same search."""
        space, found = self._space, None
        self._tried.setdefault(self._key(space.optimal), None)
        while wrong := next(filter(self._error_at, self._candidates(space)), None):
            if self._error_at(space.optimal):
                right = next((sizes for sizes in space.spread() if not self._error_at(sizes)), None)
                if right is None:
                    return self._fault(space.optimal, None)
                space, wrong = space.moved_to(right), space.optimal
            right, wrong = boundary(space.optimal, wrong, self._error_at)
            space = space.cut(right, wrong)
            found = self._fault(wrong, space.ranges)
        return found

    def _candidates(self, space: SizeSpace) -> Iterator[Sizes]:
        return chain([space.optimal], space.spread(), self._suspects(space))

    def _key(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[name] for name in self._space.ranges)

    def _error_at(self, sizes: Sizes) -> BitsweepError | None:
        if (key := self._key(sizes)) not in self._tried:
            try:
                self._check(sizes)
                self._tried[key] = None
            except BitsweepError as error:
                # Its traceback would keep the run's tensors alive.
                self._tried[key] = type(error)(str(error))
        return self._tried[key]

    def _fault(self, sizes: Sizes, working: Mapping[str, SizeRange] | None) -> SizeFault:
        cause = self._error_at(sizes)
        assert cause is not None
        return SizeFault(sizes, cause, working)

    def _error(self, fault: SizeFault) -> BitsweepError:
        given = self._space.ranges
        where = " and ".join(f"{fault.sizes[name]} in {_text(given[name])}" for name in given)
        changes = " and ".join(
            f"{_text(given[name])} to {_text(limits)}"
            for name, limits in (fault.working or {}).items()
            if _text(limits) != _text(given[name])
        )
        fix = f" In shapes, change {changes}, where it is right." if changes else ""
        return type(fault.cause)(f"The model fails at size {where}.{fix} {fault.cause}")


def _text(limits: SizeRange) -> str:
    return f"{limits.low}..{limits.high}"
