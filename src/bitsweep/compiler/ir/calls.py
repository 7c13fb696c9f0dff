"""The calls that stand for bitsweep's kernels in Relax until their TIR is generated.

Each is a pure packed call whose last argument describes it in JSON, so a module is complete, and
can be printed, after any pass.
"""

from __future__ import annotations

import hashlib
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any, Generic

from pydantic import TypeAdapter
from tvm import relax
from tvm.ir import Call, Expr, StringImm, Type

from bitsweep.compiler.ir.epilogue import Step, StepKind
from bitsweep.compiler.ir.graph import Graph, op_name, shape_of
from bitsweep.compiler.ir.kernel import CHOICES, OPERATORS, AnyOperator, Choice, Conv, Kernel
from bitsweep.compiler.ir.layout import Layout
from bitsweep.compiler.ir.ranges import items_in


def described_call(name: str, arguments: list[Expr], header: bytes, result: Type) -> Call:
    text = StringImm(header.decode())
    return relax.call_pure_packed(f"bitsweep.{name}", *arguments, text, ty_args=result)


def is_described_call(value: Expr, name: str) -> bool:
    is_packed = op_name(value) == "call_pure_packed"
    return is_packed and value.args[0].global_symbol == f"bitsweep.{name}"


def blocked_type(layout: Layout, plain: Expr) -> relax.TensorType:
    """For a tensor with as many elements as `plain` has."""
    if shape_of(plain) is not None:
        return relax.TensorType([layout.count], layout.dtype)
    images = items_in(plain, layout.channels * layout.height * layout.width)
    return relax.TensorType([images, layout.image_count], layout.dtype)


@dataclass(frozen=True)
class _Header(Generic[AnyOperator]):
    kernel: Kernel[AnyOperator]
    kinds: tuple[StepKind, ...]
    channel_axis: int
    source_zero: int
    choice: tuple[str, dict[str, Any]] | None
    reasons: tuple[str, ...]
    more_weights: int


@cache
def adapter_for(record: Any, operator: Any = None) -> TypeAdapter[Any]:
    """For a dataclass, or for a generic one of this operator."""
    return TypeAdapter(record[operator] if operator else record)


@dataclass(frozen=True, eq=False)
class KernelCall:
    """`inputs` are the sources and then the epilogue's operands. `weights` are OIHW, and so are
    `scales`, which only weights that are stored in groups have. Those are a `Conv`'s. Any other
    operator's constant tensors, such as each fused layer's, are `more_weights`.

    Inputs and result are plain tensors until `wrap_layouts`, and blocked after it. `channel_axis`
    refers to the plain result. `reasons` tell the log why the kernel is as it is.
    """

    kernel: Kernel
    inputs: tuple[Expr, ...]
    weights: Expr | None = None
    steps: tuple[Step, ...] = ()
    channel_axis: int = 1
    source_zero: int = 0
    choice: Choice | None = None
    reasons: tuple[str, ...] = ()
    scales: Expr | None = None
    more_weights: tuple[Expr, ...] = ()

    @staticmethod
    def match(value: Expr) -> KernelCall | None:
        if not is_described_call(value, "kernel"):
            return None
        _, *arguments, operator, text = value.args
        header = adapter_for(_Header, OPERATORS[operator.value]).validate_json(text.value)
        count = 1 + len(header.kernel.operands)
        inputs, rest = arguments[:count], arguments[count:]
        more_weights, rest = tuple(rest[: header.more_weights]), rest[header.more_weights :]
        weights = rest.pop(0) if isinstance(header.kernel.op, Conv) else None
        scales = rest.pop(0) if len(rest) > len(header.kinds) else None
        steps = [Step(k, c.value.numpy()) for k, c in zip(header.kinds, rest, strict=True)]
        choice = CHOICES[header.choice[0]](**header.choice[1]) if header.choice else None
        facts = header.channel_axis, header.source_zero, choice, header.reasons
        return KernelCall(
            header.kernel, tuple(inputs), weights, tuple(steps), *facts, scales, more_weights
        )

    @staticmethod
    def all_in(graph: Graph) -> list[KernelCall]:
        return [call for _, value in graph.calls() if (call := KernelCall.match(value))]

    def build(self, result: Type) -> Call:
        kinds = tuple(step.kind for step in self.steps)
        choice = (self.choice.record_name(), asdict(self.choice)) if self.choice else None
        header = _Header(
            self.kernel,
            kinds,
            self.channel_axis,
            self.source_zero,
            choice,
            self.reasons,
            len(self.more_weights),
        )
        weights = [tensor for tensor in (self.weights, self.scales) if tensor is not None]
        values = [relax.const(step.values, "float64") for step in self.steps]
        operator: type = type(self.kernel.op)
        arguments = [
            *self.inputs,
            *self.more_weights,
            *weights,
            *values,
            StringImm(operator.__name__),
        ]
        return described_call(
            "kernel", arguments, adapter_for(_Header, operator).dump_json(header), result
        )

    def with_source(self, **changes: Any) -> KernelCall:
        return self._with_formats(source=replace(self.kernel.conv.source, **changes))

    def with_weights(self, **changes: Any) -> KernelCall:
        return self._with_formats(weights=replace(self.kernel.conv.weights, **changes))

    def with_sums(self, **changes: Any) -> KernelCall:
        return self._with_formats(sums=replace(self.kernel.conv.sums, **changes))

    def _with_formats(self, **formats: Any) -> KernelCall:
        return replace(self, kernel=replace(self.kernel, op=replace(self.kernel.conv, **formats)))

    def with_input_layouts(self, inputs: list[tuple[Expr, Layout]]) -> KernelCall:
        tensors, (src, *operands) = zip(*inputs, strict=True)
        kernel = replace(self.kernel, src=src, operands=tuple(operands))
        return replace(self, kernel=kernel, inputs=tensors)

    @property
    def key(self) -> str:
        """Equal for kernels that take the same time, whichever model they come from."""
        kernel = self.kernel
        src, dst, *operands = (
            replace(x, fill=0) for x in (kernel.src, kernel.dst, *kernel.operands)
        )
        plain = Kernel(kernel.op, src, dst, tuple(operands), kernel.is_open)
        # Without defaults, a field that a later release adds leaves stored keys valid.
        adapter = adapter_for(Kernel, kernel.op.__class__)
        fields = adapter.dump_python(plain, mode="json", exclude_defaults=True)
        text = (
            adapter_for(dict)
            .dump_json(fields | {"op": kernel.op.key_fields(fields["op"])})
            .decode()
        )
        text += " ".join(step.kind for step in self.steps)
        return f"{kernel.label}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"


_REPACK = TypeAdapter(tuple[Layout, tuple[float, int] | None])


@dataclass(frozen=True, eq=False)
class Pack:
    """Plain to blocked, quantizing on the way if a scale and zero point are given."""

    source: Expr
    layout: Layout
    quantization: tuple[float, int] | None = None

    @staticmethod
    def match(value: Expr) -> Pack | None:
        if not is_described_call(value, "pack"):
            return None
        return Pack(value.args[1], *_REPACK.validate_json(value.args[2].value))

    def build(self) -> Call:
        header = _REPACK.dump_json((self.layout, self.quantization))
        return described_call("pack", [self.source], header, blocked_type(self.layout, self.source))


@dataclass(frozen=True, eq=False)
class Unpack:
    """Blocked to plain."""

    source: Expr
    layout: Layout

    @staticmethod
    def match(value: Expr) -> Unpack | None:
        if not is_described_call(value, "unpack"):
            return None
        return Unpack(value.args[1], _REPACK.validate_json(value.args[2].value)[0])

    def build(self, result: Type) -> Call:
        return described_call(
            "unpack", [self.source], _REPACK.dump_json((self.layout, None)), result
        )
