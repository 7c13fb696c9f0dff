"""Which Relax calls become kernels: what a pattern is, and those that every backend has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

from tvm import relax
from tvm.ir import Call, Expr

from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.constants import is_constant
from bitsweep.compiler.ir.graph import Graph, op_name, shape_of, sizes_of
from bitsweep.compiler.ir.kernel import Conv, Kernel, Pool, Window
from bitsweep.compiler.ir.layout import NARROW_CHANNELS, NO_MARGINS, Layout, Margins
from bitsweep.compiler.ir.ranges import form_of


@dataclass(frozen=True)
class Pattern:
    """Takes calls of its `operators`, `when` that holds, unless `refusal` gives a reason.

    `build` is given the size of a channel block. `sources` are the inputs that are not weights.
    Whatever the pattern, those must be float32 tensors. Their sizes must be fixed, but for those
    that it `opens`: an image's batch, or the axes before a row's last.
    """

    operators: tuple[str, ...]
    build: Callable[[Graph, Call, int], KernelCall]
    refusal: Callable[[Graph, Call], str | None] = lambda graph, call: None
    when: Callable[[Graph, Call], bool] = lambda graph, call: True
    sources: Callable[[Graph, Call], Sequence[Expr]] = lambda graph, call: call.args[:1]
    opens: Callable[[Call], Literal["images", "rows"] | None] = lambda call: None


_POOLS = tuple(f"nn.{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2))


def axes_of(axes: Any, rank: int) -> list[int]:
    """From an operator's attribute, which names one axis, several or all."""
    listed = range(rank) if axes is None else [axes] if isinstance(axes, int) else axes
    return sorted(int(axis) % rank for axis in listed)


def _sizes(value: Expr) -> list[int]:
    """1 stands in for an open size."""
    return [abs(max(size, -1)) for size in form_of(value) or ()]


def as_image(value: Expr, block: int, halo: Margins = NO_MARGINS) -> Layout:
    batch, channels, *space = _sizes(value)
    height, width = (1, 1, *space)[-2:]
    return Layout(batch, channels, height, width, block=block, halo=halo)


def as_rows(value: Expr, block: int) -> tuple[Layout, int]:
    """The layout whose channels are the last axis, and that axis."""
    *leading, channels = _sizes(value)
    return Layout(prod(leading), channels, 1, 1, block=block), len(leading)


def _window(call: Call, size: list[int]) -> Window:
    def pair(values: list[int]) -> tuple[int, int]:
        first, second = (1, *map(int, values))[-2:]
        return first, second

    pads = [int(pad) for pad in call.attrs.padding]
    top, left, bottom, right = pads if len(size) == 2 else (0, pads[0], 0, pads[1])
    stride, dilation = pair(call.attrs.strides), pair(call.attrs.dilation)
    return Window(pair(size), stride, dilation, (top, left, bottom, right))


def _convolution(graph: Graph, call: Call, block: int) -> KernelCall:
    source, weights = call.args
    outputs, inputs, *size = sizes_of(weights)
    conv = Conv(_window(call, size), int(call.attrs.groups))
    if len(size) == 1:
        weights = graph.emit(relax.op.reshape(weights, [outputs, inputs, *conv.window.size]))
    is_narrow = inputs <= NARROW_CHANNELS and conv.groups == conv.window.dilation[1] == 1
    src = as_image(source, inputs if is_narrow else block, conv.window.padding)
    return KernelCall(Kernel(conv, src, as_image(call, block)), (source,), weights)


def _pool(_graph: Graph, call: Call, block: int) -> KernelCall:
    source = call.args[0]
    if op_name(call) == "mean":
        pool = Pool(Window(as_image(source, block).shape[2:]), "mean")
    else:
        reduction: Any = "max" if op_name(call) in _POOLS[:2] else "mean"
        counts_padding = reduction == "mean" and bool(call.attrs.count_include_pad)
        pool = Pool(_window(call, call.attrs.pool_size), reduction, counts_padding)
    src = as_image(source, block, pool.window.padding if pool.counts_padding else NO_MARGINS)
    return KernelCall(Kernel(pool, src, as_image(call, block)), (source,))


def _dense(graph: Graph, call: Call, block: int) -> KernelCall:
    source, matrix = call.args
    inputs, outputs = sizes_of(matrix)
    transposed = graph.emit(relax.op.permute_dims(matrix, [1, 0]))
    weights = graph.emit(relax.op.reshape(transposed, [outputs, inputs, 1, 1]))
    (src, axis), (dst, _) = as_rows(source, block), as_rows(call, block)
    return KernelCall(Kernel(Conv(Window()), src, dst), (source,), weights, (), axis)


def computed_weights(graph: Graph, call: Call) -> str | None:
    are_known = all(is_constant(graph, weights) for weights in call.args[1:])
    return None if are_known else "its weights are not constants"


def _other_mean(_graph: Graph, call: Call) -> str | None:
    rank = call.args[0].ty.ndim
    if op_name(call) == "mean" and (
        rank not in (3, 4) or axes_of(call.attrs.axis, rank) != [*range(2, rank)]
    ):
        return "it does not average over the spatial axes"
    return None


NO_MATRIX = "it multiplies by a vector or by a batch of constant matrices"
CONVOLUTION = Pattern(
    ("nn.conv1d", "nn.conv2d"), _convolution, computed_weights, opens=lambda _: "images"
)
DENSE = Pattern(
    ("matmul",),
    _dense,
    lambda _, call: None if len(shape_of(call.args[1]) or ()) == 2 else NO_MATRIX,
    when=lambda graph, call: is_constant(graph, call.args[1]),
    opens=lambda _: "rows",
)
POOLING = Pattern((*_POOLS, "mean"), _pool, _other_mean, opens=lambda _: "images")
