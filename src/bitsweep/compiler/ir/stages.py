"""A kernel of several stages, each of which was a kernel of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from bitsweep.compiler.ir.calls import KernelCall, adapter_for
from bitsweep.compiler.ir.kernel import OPERATORS, Conv, Kernel, Operator


def _dumped(kernel: Kernel) -> Any:
    operator: type = type(kernel.op)
    fields = adapter_for(Kernel, operator).dump_python(kernel, mode="json", exclude_defaults=True)
    return operator.__name__, fields


def _loaded(dumped: Any) -> Any:
    operator, fields = dumped
    return adapter_for(Kernel, OPERATORS[operator]).validate_python(fields)


@dataclass(frozen=True)
class Stage:
    """A kernel for one image, the name of its algorithm, and how many `steps` it has."""

    kernel: Annotated[Any, PlainSerializer(_dumped), PlainValidator(_loaded)]
    algorithm: str
    steps: int = 0
    source_zero: int = 0


@dataclass(frozen=True)
class Stages(Operator):
    """Each stage's source is the result of the one before, which nothing else reads.

    The kernel's tensors are the first stage's source and then every stage's operands. Its call
    holds the stages' steps, and their weights, one after another.
    """

    stages: tuple[Stage, ...]

    @property
    def kernels(self) -> list[Kernel]:
        return [stage.kernel for stage in self.stages]

    def names(self, kernel: Kernel) -> tuple[str, str]:
        kinds = (stage.op.names(stage)[0] for stage in self.kernels)
        return "_".join(kinds), f"{kernel.dst.height}x{kernel.dst.width}"

    @property
    def sources(self) -> int:
        return self.kernels[0].op.sources

    @property
    def layers(self) -> int:
        return max(sum(isinstance(stage.op, Conv) for stage in self.kernels), 1)

    def weight_count(self, kernel: Kernel) -> int:
        return sum(stage.weight_count for stage in self.kernels)

    def weight_bytes(self, kernel: Kernel) -> int:
        return sum(stage.weight_bytes for stage in self.kernels)

    def multiply_adds(self, kernel: Kernel) -> int:
        return kernel.dst.batch * sum(stage.multiply_adds for stage in self.kernels)

    def source_bytes(self, kernel: Kernel) -> int:
        first = self.kernels[0]
        return kernel.dst.batch * first.op.source_bytes(first)

    def key_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        return dict(_without_zero_points(fields))


def _without_zero_points(value: Any) -> Any:
    if isinstance(value, dict):
        kept = (name for name in value if name not in ("fill", "source_zero"))
        return {name: _without_zero_points(value[name]) for name in kept}
    return list(map(_without_zero_points, value)) if isinstance(value, list | tuple) else value


def merged(calls: Sequence[KernelCall]) -> KernelCall:
    """One call for a chain of them, which have their choices."""
    stages = tuple(
        Stage(call.kernel.with_batch(1), call.choice.algorithm, len(call.steps), call.source_zero)
        for call in calls
        if call.choice
    )
    first, last = calls[0].kernel, calls[-1].kernel
    operands = tuple(layout for call in calls for layout in call.kernel.operands)
    return replace(
        calls[-1],
        kernel=Kernel(Stages(stages), first.src, last.dst, operands, last.is_open),
        inputs=(calls[0].inputs[0], *(tensor for call in calls for tensor in call.inputs[1:])),
        weights=None,
        more_weights=tuple(call.weights for call in calls if call.weights is not None),
        steps=tuple(step for call in calls for step in call.steps),
        source_zero=0,
        choice=None,
        reasons=tuple(dict.fromkeys(reason for call in calls for reason in call.reasons)),
    )
