"""Softmax, layer norm and RMS norm."""

from dataclasses import dataclass
from typing import Literal

from tvm.ir import Call

from bitsweep.compiler.backends import patterns
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.constants import evaluate
from bitsweep.compiler.ir.epilogue import Step
from bitsweep.compiler.ir.graph import Graph, op_name
from bitsweep.compiler.ir.kernel import Kernel, Operator


@dataclass(frozen=True)
class Normalize(Operator):
    function: Literal["softmax", "layer_norm", "rms_norm"]
    epsilon: float = 0.0

    def names(self, kernel: Kernel) -> tuple[str, str]:
        return f"{self.function}_{kernel.dst.channels}", str(kernel.dst.pixels)

    def takes_rows(self, kernel: Kernel) -> bool:
        return True


def _axes(call: Call) -> list[int]:
    return patterns.axes_of(
        call.attrs.axis if op_name(call) == "nn.softmax" else call.attrs.axes, call.ty.ndim
    )


def _build(graph: Graph, call: Call, block: int) -> KernelCall:
    is_last = _axes(call) == [call.ty.ndim - 1]
    layout, axis = patterns.as_rows(call, block) if is_last else (patterns.as_image(call, block), 1)
    op, steps = Normalize("softmax"), []
    if op_name(call) == "nn.layer_norm":
        op = Normalize("layer_norm", float(call.attrs.epsilon))
        gain, shift = (evaluate(graph, weights) for weights in call.args[1:])
        steps = [Step.of("affine", gain, shift)]
    elif op_name(call) == "nn.rms_norm":
        op = Normalize("rms_norm", float(call.attrs.epsilon))
        steps = [Step.of("affine", evaluate(graph, call.args[1]), 0)]
    return KernelCall(Kernel(op, layout, layout), (call.args[0],), None, tuple(steps), axis)


def _refusal(graph: Graph, call: Call) -> str | None:
    if _axes(call) not in ([call.ty.ndim - 1], [1] * (call.ty.ndim == 4)):
        return "it runs over neither the last axis nor an image's channels"
    return patterns.computed_weights(graph, call)


PATTERN = patterns.Pattern(
    ("nn.softmax", "nn.layer_norm", "nn.rms_norm"),
    _build,
    _refusal,
    opens=lambda call: "rows" if _axes(call) == [call.ty.ndim - 1] else "images",
)
