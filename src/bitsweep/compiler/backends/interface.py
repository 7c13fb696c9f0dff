"""What the passes ask of a kind of hardware, and what a backend asks of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
from tvm import tirx
from tvm.target import Target

from bitsweep.compiler.backends.patterns import Pattern
from bitsweep.compiler.ir.attention import Attention
from bitsweep.compiler.ir.epilogue import Program, Step, fold
from bitsweep.compiler.ir.kernel import Choice, Kernel
from bitsweep.compiler.ir.layout import Layout
from bitsweep.compiler.ir.recurrence import Recurrence
from bitsweep.results.decoder import Decoder
from bitsweep.support.errors import BitsweepError

Constants = dict[str, np.ndarray]
Ranked = tuple[float, Choice]
"""A choice, after its time by the backend's cost model."""
Quantizing = tuple[float, int] | None
"""The scale and zero point that turn a float32 tensor into integers."""
Forms = tuple[tuple[int, ...], ...]
"""Shapes, in which each open size is a negative number."""


@dataclass(frozen=True)
class Signature:
    """A kernel with its epilogue, and the name, length and type of each constant argument."""

    kernel: Kernel
    program: Program
    constants: tuple[tuple[str, int, str], ...]


class KernelData(NamedTuple):
    steps: Sequence[Step]
    weights: np.ndarray | None
    scales: np.ndarray | None
    source_zero: int


@dataclass(frozen=True)
class Multiplier:
    """An arithmetic: the type that it multiplies, and what it takes from every activation first."""

    name: str
    kind: str = field(default="int16", kw_only=True)
    lowered_by: int = field(default=0, kw_only=True)
    own_peak: str = field(default="", kw_only=True)

    @property
    def peak(self) -> str:
        """The measured rate that bounds it."""
        return self.own_peak or ("int16" if self.kind == "int32" else self.kind)


@dataclass(frozen=True)
class Algorithm:
    """One way to compute a kernel. Its functions are given the backend's `machine`.

    `choices` gives nothing for a kernel that it cannot compute. If it `is_exclusive`, no other
    algorithm is offered where it gives some. `constants` lays out the weights, and `tables`
    gives any other arrays. `emit` writes the code, and `multiply_adds` counts those that it cannot
    do without. For a dense layer, `weight` reads one back from the constants, by its output and its
    input.
    """

    choices: Callable[[Kernel, Any, int], Iterable[Ranked]]
    emit: Callable[[Any, Kernel, Choice, Any], None]
    patterns: tuple[Pattern, ...] = ()
    constants: Callable[[Kernel, Choice, Any, np.ndarray, Any], Constants] = lambda *_: {}
    arithmetic: Callable[[Kernel, Any], Multiplier | None] = lambda *_: None
    multiply_adds: Callable[[Kernel, Choice], int] = lambda kernel, _: kernel.multiply_adds
    is_exclusive: bool = False
    needs_pass: str | None = None
    tables: Callable[[Kernel], Constants] = lambda _: {}
    weight: Callable[..., Any] | None = None


class PeakTrial(NamedTuple):
    """A function, its arguments, and the operations or bytes in one call."""

    function: tirx.PrimFunc
    arguments: Sequence[Any]
    amount: int


@dataclass(frozen=True)
class Backend(ABC):
    """`block` channels are stored together. `machine` has a `name`, and its vectors' `lanes`.

    Unless it `packs_integers`, weights of fewer bits than a byte fill one in integer kernels.
    If it `stores_halves`, its kernels read and write tensors of half precision. With
    `prefill_rows`, no size is left open, and a prompt is read so many tokens at a time. Unless it
    `fuses_attention`, it has that operator only with a cache, on one tensor of all three inputs.
    """

    machine: Any
    threads: int
    block: int

    algorithms: ClassVar[Mapping[str, Algorithm]]
    kernel_noun: ClassVar[str] = "kernel"
    packs_integers: ClassVar[bool] = True
    stores_halves: ClassVar[bool] = False
    fuses_attention: ClassVar[bool] = True
    prefill_rows: ClassVar[int | None] = None

    @abstractmethod
    def function(self, signature: Signature, choice: Choice) -> tirx.PrimFunc:
        """It takes the source, the operands, the constants and the output."""

    @abstractmethod
    def pack(
        self, shape: tuple[int, ...], dtype: str, layout: Layout, how: Quantizing
    ) -> tirx.PrimFunc:
        """A `shape` that starts with a negative number has any number of images, one a row."""

    @abstractmethod
    def unpack(self, shape: tuple[int, ...], dtype: str, layout: Layout) -> tirx.PrimFunc: ...

    @abstractmethod
    def source(self, function: tirx.PrimFunc, target: Target) -> tuple[str, str]:
        """The suffix and the text of what people can read of a function's code."""

    @abstractmethod
    def attention(self, op: Attention, forms: Forms, decoder: Decoder | None) -> tirx.PrimFunc:
        """With a `decoder`, the positions, the layer and the cache follow its tensors."""

    @abstractmethod
    def checked_positions(self, decoder: Decoder, rows: Any) -> tirx.PrimFunc:
        """From the tokens and the first one's position to the tokens and all their positions."""

    def why_no_cache(self, op: Attention) -> str | None:
        return None

    def recurrence(self, loop: Recurrence, weights: np.ndarray) -> tuple[tirx.PrimFunc, np.ndarray]:
        """Its kernel, and the weights as that reads them."""
        raise BitsweepError(f"There is no {self.kernel_noun} for the steps of an {loop.kind}.")

    def prelude(self) -> str:
        """What must stand before its kernels, if they are source."""
        return ""

    def arithmetic_trials(self) -> dict[str, PeakTrial]:
        """By the type that is multiplied."""
        return {}

    def reading_trial(self, memory: Any, size: int) -> PeakTrial:
        """Reads the first `size` bytes of a float32 tensor."""
        raise NotImplementedError

    @property
    def patterns(self) -> list[Pattern]:
        return [pattern for each in self.algorithms.values() for pattern in each.patterns]

    def choices(self, kernel: Kernel, passes: Collection[str]) -> tuple[Choice, ...]:
        """The first is the rule's, and the tuner measures the next few."""
        allowed = (
            name for name, each in self.algorithms.items() if each.needs_pass in (None, *passes)
        )
        return _choices(self, kernel, tuple(allowed))

    def trial_order(self, options: list[Ranked]) -> tuple[Choice, ...]:
        """`options` come fastest first."""
        return tuple(choice for _, choice in options)

    def multiplier(self, kernel: Kernel, choice: Choice) -> Multiplier | None:
        return self.algorithms[choice.algorithm].arithmetic(kernel, self.machine)

    def epilogue_constants(
        self, kernel: Kernel, program: Program, parameters: np.ndarray
    ) -> Constants:
        return {"parameters": parameters}

    def prepare(
        self, kernel: Kernel, choice: Choice, data: KernelData
    ) -> tuple[Signature, Constants]:
        program, parameters = fold(data.steps, kernel.dst.channels, kernel.block)
        constants = self.epilogue_constants(kernel, program, parameters)
        constants |= self.algorithms[choice.algorithm].tables(kernel)
        if data.weights is not None:
            lay_out = self.algorithms[choice.algorithm].constants
            constants |= lay_out(kernel, choice, self.machine, data.weights, data.scales)
            if kernel.is_integer and (math := self.multiplier(kernel, choice)):
                constants["starts"] = _starting_sums(
                    kernel, data.weights, data.source_zero - math.lowered_by
                )
        shapes = tuple((name, array.size, array.dtype.name) for name, array in constants.items())
        return Signature(kernel, program, shapes), constants


@cache
def _choices(backend: Backend, kernel: Kernel, names: tuple[str, ...]) -> tuple[Choice, ...]:
    options: list[Ranked] = []
    for algorithm in (backend.algorithms[name] for name in names):
        own = list(algorithm.choices(kernel, backend.machine, backend.threads))
        if own and algorithm.is_exclusive:
            return tuple(choice for _, choice in own)
        options += own
    return backend.trial_order(sorted(options, key=lambda option: option[0]))


def _starting_sums(kernel: Kernel, weights: np.ndarray, source_zero: int) -> np.ndarray:
    """Sums start from here, which takes the source's zero point out of every product."""
    starts = -source_zero * weights.reshape(len(weights), -1).sum(axis=1, dtype=np.int64)
    dtype = np.int32 if kernel.conv.sum_bits <= 32 else np.int64
    return np.pad(starts, (0, -len(starts) % kernel.block)).astype(dtype)
