"""What quantizing as the model runs needs: each row's extreme, and a row's division by a number."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import add
from typing import Literal

import numpy as np
from tvm import tirx
from tvm.ir import Call, Expr

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.cpu.ops.normalize import Blocks, Channels, OverChannels
from bitsweep.compiler.backends.patterns import Pattern, as_rows, axes_of
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.epilogue import Step
from bitsweep.compiler.ir.graph import Graph, dtype_of, op_name
from bitsweep.compiler.ir.kernel import ELEMENTWISE, Kernel, Operator
from bitsweep.compiler.ir.ranges import form_of
from bitsweep.compiler.ir.row_operands import for_each_row, is_row_operand
from bitsweep.formats import ACTIVATION_BLOCK


@dataclass(frozen=True)
class RowExtreme(Operator):
    """Its result has one channel."""

    function: Literal["max", "min", "max_abs"]

    def names(self, kernel: Kernel) -> tuple[str, str]:
        return f"row_{self.function}_{kernel.src.channels}", str(kernel.dst.pixels)

    def takes_rows(self, kernel: Kernel) -> bool:
        return True


def _has_long_rows(value: Expr) -> bool:
    """Short rows would not repay a kernel, and a dense layer rounds blocks of its source itself."""
    shape = form_of(value) or ()
    return len(shape) > 1 and shape[-1] > ACTIVATION_BLOCK and dtype_of(value) == "float32"


def _is_over_rows(_graph: Graph, call: Call) -> bool:
    rank = call.args[0].ty.ndim
    is_last = bool(call.attrs.keepdims) and axes_of(call.attrs.axis, max(rank, 1)) == [rank - 1]
    return is_last and _has_long_rows(call.args[0])


def _reduced(graph: Graph, call: Call) -> tuple[RowExtreme, Expr]:
    source = graph.value(call.args[0])
    if op_name(call) == "max" and op_name(source) == "abs":
        return RowExtreme("max_abs"), source.args[0]
    return RowExtreme("max" if op_name(call) == "max" else "min"), call.args[0]


def _extreme(graph: Graph, call: Call, block: int) -> KernelCall:
    op, source = _reduced(graph, call)
    src, axis = as_rows(source, block)
    return KernelCall(Kernel(op, src, replace(src, channels=1)), (source,), channel_axis=axis)


def _divides_rows(graph: Graph, call: Call) -> bool:
    is_whole = form_of(call.args[0]) == form_of(call)
    return is_whole and _has_long_rows(call) and is_row_operand(graph, call.args[1], call)


def _division(graph: Graph, call: Call, block: int) -> KernelCall:
    rows, axis = as_rows(call, block)
    kernel = Kernel(ELEMENTWISE, rows, rows, (replace(rows, channels=1),))
    inputs = call.args[0], for_each_row(graph, call.args[1], call)
    return KernelCall(kernel, inputs, steps=(Step.of("divide", 1, 0),), channel_axis=axis)


class RowExtremes(OverChannels[RowExtreme]):
    operator = RowExtreme
    patterns = (
        Pattern(
            ("max", "min"),
            _extreme,
            when=_is_over_rows,
            sources=lambda graph, call: _reduced(graph, call)[1:],
            opens=lambda _: "rows",
        ),
        Pattern(("divide",), _division, when=_divides_rows, opens=lambda _: "rows"),
    )

    def result(self, channels: Channels, read: Blocks, op: RowExtreme) -> Blocks:
        def sizes(block: V.Index) -> Expr:
            return tirx.abs(read(block))

        combine: Callable[..., Expr] = tirx.Min if op.function == "min" else tirx.Max
        neutral = np.inf if op.function == "min" else -np.inf
        values = sizes if op.function == "max_abs" else read
        extreme = V.held(channels.reduce(values, combine, neutral))
        # A comparison drops NaN, so a sum watches for it.
        watch = V.held(channels.reduce(sizes, add, 0))
        return lambda _: tirx.Select(tirx.isnan(watch), watch, extreme)
