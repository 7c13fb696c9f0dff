"""Replaces the operators that we have kernels for by calls to those, still in float."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Literal

import tvm
from tvm import relax
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.activations import match_activation
from bitsweep.compiler.calls import KernelCall
from bitsweep.compiler.constants import evaluate, is_constant
from bitsweep.compiler.graph import Graph, dtype_of, op_name, rewriting_pass, shape_of, sizes_of
from bitsweep.compiler.kernels.epilogue import Step
from bitsweep.compiler.kernels.layout import (
    NARROW_CHANNELS,
    NO_MARGINS,
    Layout,
    Margins,
    block_size,
)
from bitsweep.compiler.kernels.spec import (
    ELEMENTWISE,
    Concat,
    Conv,
    Kernel,
    Normalize,
    Pool,
    Product,
    Window,
)
from bitsweep.compiler.views import origin_of

_CONVOLUTIONS = ("nn.conv1d", "nn.conv2d")
_POOLS: dict[str, Literal["max", "mean"]] = {
    "nn.max_pool1d": "max",
    "nn.max_pool2d": "max",
    "nn.avg_pool1d": "mean",
    "nn.avg_pool2d": "mean",
}
_MOST_ELEMENTS = 2**30


def select_kernels(for_cuda: bool = False) -> tvm.transform.Pass:
    return rewriting_pass("SelectKernels", partial(_select, for_cuda))


def refusal(graph: Graph, call: Call, for_cuda: bool = False) -> str | None:
    """Why none of our kernels takes this call, or None if one does."""
    name = op_name(call)
    if name not in _BUILDERS and not (shape_of(call) and match_activation(graph, call)):
        return "bitsweep has no kernel for this operator"
    sources = _sources(graph, call)
    shapes = [shape_of(value) or (0,) for value in (*sources, call)]
    if any(0 in shape for shape in shapes):
        return "its shape is empty or not fixed"
    if {dtype_of(value) for value in (*sources, call)} != {"float32"}:
        return "its tensors are not float32"
    if any(is_constant(graph, source) for source in sources):
        return "its input is a constant"
    if max(map(_padded_size, shapes)) > _MOST_ELEMENTS:
        return "its tensors are too large for 32-bit offsets"
    is_grouped = name in _CONVOLUTIONS and call.attrs.groups > 1
    if for_cuda and (
        is_grouped or len(sources) > 1 or name in ("concat", "nn.softmax", "nn.layer_norm")
    ):
        return "bitsweep has no CUDA kernel for this form"
    return _unusual_form(graph, call, len(shapes[0]))


def _sources(graph: Graph, call: Call) -> list[Expr]:
    """The inputs that are not weights."""
    name = op_name(call)
    if name == "concat":
        return list(graph.value(call.args[0]).fields)
    if name == "matmul" and not is_constant(graph, call.args[1]):
        return list(call.args)
    activation = None if name in _BUILDERS else match_activation(graph, call)
    return [activation[0] if activation else call.args[0]]


def _padded_size(shape: tuple[int, ...]) -> int:
    """With either of the axes that can hold the channels rounded up to a block."""
    return max(prod(shape) // size * (size + block_size()) for size in (*shape[1:2], shape[-1]))


def _unusual_form(graph: Graph, call: Call, rank: int) -> str | None:
    name = op_name(call)
    if name in (*_CONVOLUTIONS, "nn.layer_norm") and not all(
        is_constant(graph, weights) for weights in call.args[1:]
    ):
        return "its weights are not constants"
    if name == "matmul":
        right = len(shape_of(call.args[1]) or ())
        if right != 2 if is_constant(graph, call.args[1]) else min(rank, right) < 2:
            return "it multiplies by a vector or by a batch of constant matrices"
    if name == "mean" and (rank not in (3, 4) or _axes(call, rank) != list(range(2, rank))):
        return "it does not average over the spatial axes"
    if name == "concat" and (rank, _axes(call, rank)) != (4, [1]):
        return "it does not join the channels of images"
    is_normalization = name in ("nn.softmax", "nn.layer_norm")
    if is_normalization and _axes(call, rank) not in ([rank - 1], [1] * (rank == 4)):
        return "it runs over neither the last axis nor an image's channels"
    return None


def _axes(call: Call, rank: int) -> list[int]:
    axes = call.attrs.axes if op_name(call) == "nn.layer_norm" else call.attrs.axis
    axes = range(rank) if axes is None else [axes] if isinstance(axes, int) else axes
    return sorted(int(axis) % rank for axis in axes)


def _select(for_cuda: bool, graph: Graph, var: Var, call: Call) -> Expr | None:
    if refusal(graph, call, for_cuda):
        return None
    if build := _BUILDERS.get(op_name(call)):
        return build(graph, call).build(call.ty)
    if not (activation := match_activation(graph, call)) or _is_inside_activation(graph, var):
        return None
    source, step = activation
    layout, axis = (_image(call), 1) if len(sizes_of(call)) == 4 else _rows(call)
    kernel = Kernel(ELEMENTWISE, layout, layout)
    return KernelCall(kernel, (source,), None, (step,), axis).build(call.ty)


def _is_inside_activation(graph: Graph, var: Var) -> bool:
    """As a sigmoid is in SiLU."""
    readers = (graph.value(reader) for reader in graph.readers(var))
    matches = (match_activation(graph, call) for call in readers if op_name(call) == "multiply")
    return graph.has_one_reader(var) and any(m and not m[0].same_as(var) for m in matches)


def _image(value: Expr, block: int = 0, halo: Margins = NO_MARGINS) -> Layout:
    batch, channels, *space = sizes_of(value)
    height, width = (1, 1, *space)[-2:]
    return Layout(batch, channels, height, width, block=block or block_size(), halo=halo)


def _rows(value: Expr) -> tuple[Layout, int]:
    """The layout whose channels are the last axis, and that axis."""
    *leading, channels = sizes_of(value)
    return Layout(prod(leading), channels, 1, 1, block=block_size()), len(leading)


def _window(call: Call, size: list[int]) -> Window:
    def pair(values: list[int]) -> tuple[int, int]:
        first, second = (1, *map(int, values))[-2:]
        return first, second

    pads = [int(pad) for pad in call.attrs.padding]
    top, left, bottom, right = pads if len(size) == 2 else (0, pads[0], 0, pads[1])
    stride, dilation = pair(call.attrs.strides), pair(call.attrs.dilation)
    return Window(pair(size), stride, dilation, (top, left, bottom, right))


def _convolution(graph: Graph, call: Call) -> KernelCall:
    source, weights = call.args
    outputs, inputs, *size = sizes_of(weights)
    conv = Conv(_window(call, size), int(call.attrs.groups))
    if len(size) == 1:
        weights = graph.emit(relax.op.reshape(weights, [outputs, inputs, *conv.window.size]))
    is_narrow = inputs <= NARROW_CHANNELS and conv.groups == conv.window.dilation[1] == 1
    src = _image(source, inputs if is_narrow else block_size(), conv.window.padding)
    return KernelCall(Kernel(conv, src, _image(call)), (source,), weights)


def _matmul(graph: Graph, call: Call) -> KernelCall:
    source, matrix = call.args
    if not is_constant(graph, matrix):
        return _product(graph, call)
    inputs, outputs = sizes_of(matrix)
    transposed = graph.emit(relax.op.permute_dims(matrix, [1, 0]))
    weights = graph.emit(relax.op.reshape(transposed, [outputs, inputs, 1, 1]))
    (src, axis), (dst, _) = _rows(source), _rows(call)
    return KernelCall(Kernel(Conv(Window()), src, dst), (source,), weights, (), axis)


def _product(graph: Graph, call: Call) -> KernelCall:
    left, right = (origin_of(graph, source) for source in call.args)
    shape, inner = tuple(sizes_of(call)[:-1]), sizes_of(call.args[0])[-1]
    op = Product(
        shape, tuple(range(len(shape))), inner, left.view(shape[:-1]), right.view(shape[:-1])
    )
    dst, axis = _rows(call)
    steps = (Step.of("affine", left.gain * right.gain, 0),)
    kernel = Kernel(op, left.layout, dst, (right.layout,))
    return KernelCall(kernel, (left.tensor, right.tensor), None, steps, axis)


def _concat(graph: Graph, call: Call) -> KernelCall:
    sources = _sources(graph, call)
    src, *others = map(_image, sources)
    return KernelCall(
        Kernel(Concat(len(sources)), src, _image(call), tuple(others)), tuple(sources)
    )


def _normalization(graph: Graph, call: Call) -> KernelCall:
    rank = len(sizes_of(call))
    layout, axis = _rows(call) if _axes(call, rank) == [rank - 1] else (_image(call), 1)
    op, steps = Normalize("softmax"), []
    if op_name(call) == "nn.layer_norm":
        op = Normalize("layer_norm", float(call.attrs.epsilon))
        gain, shift = (evaluate(graph, weights) for weights in call.args[1:])
        steps = [Step.of("affine", gain, shift)]
    return KernelCall(Kernel(op, layout, layout), (call.args[0],), None, tuple(steps), axis)


def _pool(_graph: Graph, call: Call) -> KernelCall:
    source = call.args[0]
    if op_name(call) == "mean":
        pool = Pool(Window(_image(source).shape[2:]), "mean")
    else:
        reduction = _POOLS[op_name(call)]
        counts_padding = reduction == "mean" and bool(call.attrs.count_include_pad)
        pool = Pool(_window(call, call.attrs.pool_size), reduction, counts_padding)
    src = _image(source, halo=pool.window.padding if pool.counts_padding else NO_MARGINS)
    return KernelCall(Kernel(pool, src, _image(call)), (source,))


_BUILDERS: dict[str, Callable[[Graph, Call], KernelCall]] = {
    **dict.fromkeys(_CONVOLUTIONS, _convolution),
    **dict.fromkeys((*_POOLS, "mean"), _pool),
    "matmul": _matmul,
    "concat": _concat,
    "nn.softmax": _normalization,
    "nn.layer_norm": _normalization,
}
