"""Kernels that read and write plain tensors, with no blocked layout and no epilogue."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tvm import relax
from tvm.ir import Expr

from bitsweep.compiler.ir.calls import adapter_for
from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.ir.ranges import form_of

Shapes = tuple[tuple[int, ...], ...]


class PlainOperator(ABC):
    """A subclass is a frozen dataclass. Its calls take float32 sources, and then its weights."""

    @property
    @abstractmethod
    def label(self) -> str:
        """Its kernel's name."""

    @property
    @abstractmethod
    def subject(self) -> str:
        """What an error calls it."""

    @property
    @abstractmethod
    def method(self) -> str:
        """How it is computed, for the log."""

    @property
    @abstractmethod
    def reason(self) -> str:
        """Why it has a kernel, for the log."""

    @property
    def weight_tensors(self) -> int:
        return 0

    @abstractmethod
    def multiply_adds(self, shapes: Shapes) -> int:
        """On sources of these shapes."""

    @abstractmethod
    def activation_bytes(self, shapes: Shapes) -> int: ...


AnyPlainOperator = TypeVar("AnyPlainOperator", bound=PlainOperator)


@dataclass(frozen=True)
class PlainKernel(Generic[AnyPlainOperator]):
    """`forms` are its sources' shapes, in which each dynamic dimension is a negative number, and
    `shapes` the usual ones. With a `state`, it updates a tensor of that shape in place.
    """

    op: AnyPlainOperator
    forms: Shapes
    shapes: Shapes
    state: tuple[int, ...] | None = None

    @property
    def label(self) -> str:
        return f"{self.op.label}_cached" if self.state else self.op.label

    @property
    def multiply_adds(self) -> int:
        """With a state they depend on the position, and are not counted."""
        return 0 if self.state else self.op.multiply_adds(self.shapes)

    @property
    def activation_bytes(self) -> int:
        return 0 if self.state else self.op.activation_bytes(self.shapes)


@dataclass(frozen=True, eq=False)
class PlainCall:
    kernel: PlainKernel
    inputs: tuple[Expr, ...]
    weights: tuple[Expr, ...]
    result: relax.TensorType

    @staticmethod
    def of(
        graph: Graph,
        op: PlainOperator,
        tensors: Sequence[Expr],
        result: relax.TensorType,
        state: tuple[int, ...] | None = None,
    ) -> PlainCall:
        count = len(tensors) - op.weight_tensors
        sources, weights = tuple(tensors[:count]), tuple(tensors[count:])
        forms = [form_of(source) or () for source in sources]
        sizes = dict.fromkeys(size for form in forms for size in form)
        numbers = {size: -1 - index if size < 0 else size for index, size in enumerate(sizes)}
        numbered = tuple(tuple(numbers[size] for size in form) for form in forms)
        shapes = tuple(graph.ranges.shape(source) or () for source in sources)
        return PlainCall(PlainKernel(op, numbered, shapes, state), sources, weights, result)

    @property
    def key(self) -> str:
        """Equal for kernels that take the same time, whichever model they come from."""
        kernel = self.kernel
        adapter = adapter_for(PlainKernel, kernel.op.__class__)
        text = adapter.dump_json(kernel, exclude_defaults=True)
        return f"{kernel.label}_{hashlib.sha256(text).hexdigest()[:12]}"
