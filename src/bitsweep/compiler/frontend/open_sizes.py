"""Imports the operators whose results have a size that only a run shows."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from onnx import numpy_helper
from tvm import relax, te, tirx
from tvm.ir import Expr, GenericConst
from tvm.relax.frontend.onnx.onnx_frontend import onnx_input

from bitsweep.compiler.frontend import selection, slices
from bitsweep.compiler.ir.graph import dtype_of, shape_of
from bitsweep.compiler.ir.ranges import symbolic_sizes

_Inputs = Sequence[Any]
"""TVM's list, which gives None for an input that is left out."""
_Converter = Callable[[relax.BlockBuilder, _Inputs, dict[str, Any]], Expr]
BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Where", "And", "Or", "Xor"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"),
)


def with_named_sizes(builder: relax.BlockBuilder, value: Expr) -> Expr:
    """TVM's operators take symbolic sizes, but few of them take unknown ones."""
    kind = value.ty
    if not isinstance(kind, relax.TensorType) or kind.shape is not None or kind.ndim < 0:
        return value
    sizes = [tirx.Var("size", "int64") for _ in range(kind.ndim)]
    return builder.match_cast(value, relax.TensorType(sizes, kind.dtype))


def _sized_by(builder: relax.BlockBuilder, data: Expr, vector: Expr) -> tuple[Expr, list[Expr]]:
    """`data`, and the numbers of an int64 vector as symbolic sizes for operators on it."""
    sizes = [tirx.Var("size", "int64") for _ in range(int(vector.ty.shape[0]))]
    read = relax.call_pure_packed(
        "vm.builtin.tensor_to_shape", vector, ty_args=[relax.ShapeType(ndim=len(sizes))]
    )
    shape = builder.match_cast(builder.emit(read), relax.ShapeType(sizes))
    return _after(builder, data, shape), sizes


def _after(builder: relax.BlockBuilder, data: Expr, earlier: Expr, kind: Any = None) -> Expr:
    """FuseOps orders by values alone, and would use a size before it is read."""
    pair = relax.Tuple([data, earlier])
    same = relax.call_pure_packed("vm.builtin.tuple_getitem", pair, 0, ty_args=[kind or data.ty])
    return builder.emit(same)


def _shape(builder: relax.BlockBuilder, inputs: _Inputs, attrs: dict[str, Any]) -> Expr:
    """As a tensor. TVM's is a shape, which few operators take."""
    start, end = attrs.get("start", 0), attrs.get("end", inputs[0].ty.ndim)
    if (fixed := shape_of(inputs[0])) is not None:
        return _whole(*fixed[start:end])
    return builder.emit_te(selection.shape_tensor, inputs[0], start, end)


def _whole(*values: int) -> Expr:
    return relax.const(np.array(values, np.int64), "int64")


def _expand(builder: relax.BlockBuilder, inputs: _Inputs, _attrs: dict[str, Any]) -> Expr:
    data, wanted = inputs[0], inputs[1]
    missing = int(wanted.ty.shape[0]) - data.ty.ndim
    if missing > 0:
        data = builder.emit(relax.op.expand_dims(data, list(range(missing))))
    elif missing < 0:
        wanted = relax.op.concat([_whole(*[1] * -missing), wanted])
    vector = relax.op.where(relax.op.equal(wanted, _whole(1)), _shape(builder, [data], {}), wanted)
    return _repeated(builder, *_sized_by(builder, data, builder.emit(vector)))


def _repeated(builder: relax.BlockBuilder, data: Expr, sizes: list[Expr]) -> Expr:
    """Any of its own sizes may turn out to be 1."""

    def repeat(source: te.Tensor) -> te.Tensor:
        last = [size - 1 for size in source.shape]

        def element(*position: Expr) -> Expr:
            return source[tuple(map(tirx.Min, position[len(position) - len(last) :], last))]

        return te.compute(sizes, element, "expand")

    return builder.emit_te(repeat, data)


def with_common_sizes(builder: relax.BlockBuilder, operator: str, inputs: list[Expr]) -> list[Expr]:
    """TVM broadcasts only sizes of which it can prove that they match."""
    if operator not in BROADCASTING or all(shape_of(each) is not None for each in inputs):
        return inputs
    shapes = [list(getattr(each.ty, "shape", None) or ())[::-1] for each in inputs]
    if all(len(set(axis) - {1}) < 2 for axis in _keys_by_axis(shapes)):
        return inputs
    first, *others = inputs
    for other in others:
        first = _expand(builder, [first, builder.normalize(_shape(builder, [other], {}))], {})
    sizes = list(first.ty.shape)
    others = [_repeated(builder, _after(builder, each, first), sizes) for each in others]
    return onnx_input([first, *others])


def _keys_by_axis(shapes: list[list[Expr]]) -> Iterator[tuple[int, ...]]:
    """A fixed size is itself, and a symbolic one its hash."""
    keys = ([int(n) if isinstance(n, tirx.IntImm) else hash(n) for n in each] for each in shapes)
    return zip_longest(*keys, fillvalue=1)


def _constant_of_shape(builder: relax.BlockBuilder, inputs: _Inputs, attrs: dict[str, Any]) -> Expr:
    value = numpy_helper.to_array(attrs["value"]) if "value" in attrs else np.zeros(1, np.float32)
    return _expand(builder, [relax.const(value.reshape(1), str(value.dtype)), inputs[0]], {})


def _reshape(builder: relax.BlockBuilder, inputs: _Inputs, attrs: dict[str, Any]) -> Expr:
    """A size of 0 keeps the input's, and one of -1 takes what is left."""
    data, wanted, own = inputs[0], inputs[1], _shape(builder, inputs, {})
    where, equal = relax.op.where, relax.op.equal
    if data.ty.ndim and not attrs.get("allowzero"):
        axes = np.minimum(range(int(wanted.ty.shape[0])), data.ty.ndim - 1)
        kept = relax.op.take(own, _whole(*axes), 0)
        wanted = builder.emit(where(equal(wanted, _whole(0)), kept, wanted))
    given = relax.op.maximum(relax.op.abs(relax.op.prod(wanted)), _whole(1))
    left = relax.op.floor_divide(relax.op.prod(own), given)
    vector = builder.emit(where(equal(wanted, _whole(-1)), left, wanted))
    return relax.op.reshape(*_sized_by(builder, data, vector))


def _slice(builder: relax.BlockBuilder, inputs: _Inputs, _attrs: dict[str, Any]) -> Expr:
    """Each new size gets a name: TVM cannot fuse kernels whose sizes are terms in others'."""
    data, cut = inputs[0], slices.cut_axes(inputs)
    if not cut:
        return data
    if all(isinstance(data.ty.shape[axis], tirx.IntImm) for axis in cut):
        counts = [bounds.count(data.ty.shape[axis]) for axis, bounds in cut.items()]
    else:
        data, counts = _sized_by(builder, data, slices.counts_of(builder, data, cut))
    return slices.sliced(builder, data, cut, counts)


def _concat(builder: relax.BlockBuilder, inputs: _Inputs, attrs: dict[str, Any]) -> Expr:
    """TVM joins only tensors whose other sizes it can prove equal, so its kernel checks them."""
    first, *others = inputs
    axis, parts = attrs.get("axis", 0) % first.ty.ndim, [first]
    joined = builder.normalize(relax.op.concat(list(inputs), axis))
    if symbolic_sizes(joined) is not None:
        return joined
    for other in others:
        sizes = list(first.ty.shape)
        sizes[axis] = other.ty.shape[axis]
        wanted = relax.TensorType(sizes, other.ty.dtype)
        # A match_cast would be simplified away.
        parts.append(_after(builder, other, first, wanted))
    return relax.op.concat(parts, axis)


def _filled_rows(builder: relax.BlockBuilder, table_and_count: Expr) -> Expr:
    table, count = (builder.emit(table_and_count[index]) for index in (0, 1))
    table, end = _sized_by(builder, table, count)
    return builder.emit(relax.op.strided_slice(table, [0], [0], end, assume_inbound=True))


def _top_k(builder: relax.BlockBuilder, inputs: _Inputs, attrs: dict[str, Any]) -> Expr:
    data, k = inputs
    axis, largest = attrs.get("axis", -1), bool(attrs.get("largest", 1))
    if isinstance(k, GenericConst):
        count = k.value.numpy().item()
    else:
        data, (count,) = _sized_by(builder, data, k)
    if isinstance(count, int) and count and shape_of(data):
        # A GPU gets TVM's kernel for this, and a CPU ours.
        return relax.op.topk(data, count, axis, "both", largest, "int64")
    return builder.emit_te(selection.top_k, data, count, axis, largest)


def _coordinates(builder: relax.BlockBuilder, data: Expr) -> Expr:
    if dtype_of(data) != "bool":
        data = relax.op.not_equal(data, relax.const(0, dtype_of(data)))
    data = builder.normalize(data)
    mask = builder.emit(data if data.ty.ndim else relax.op.reshape(data, [1]))
    return _filled_rows(builder, builder.emit_te(selection.nonzero, mask))


def _nonzero(builder: relax.BlockBuilder, inputs: _Inputs, _attrs: dict[str, Any]) -> Expr:
    return relax.op.permute_dims(_coordinates(builder, inputs[0]))


def _compress(builder: relax.BlockBuilder, inputs: _Inputs, attrs: dict[str, Any]) -> Expr:
    data, positions = inputs[0], relax.op.squeeze(_coordinates(builder, inputs[1]), 1)
    source = data if "axis" in attrs else relax.op.flatten(data)
    return relax.op.take(source, positions, attrs.get("axis", 0))


def _suppress(builder: relax.BlockBuilder, inputs: _Inputs, attrs: dict[str, Any]) -> Expr:
    boxes, scores, *given = (inputs[index] for index in range(5))
    limits = [
        relax.const(np.zeros(1, dtype), dtype)
        if each is None
        else builder.emit(relax.op.reshape(each, [1]))
        for each, dtype in zip(given, ("int64", "float32", "float32"), strict=True)
    ]
    room = scores.ty.shape[2]
    if isinstance(given[0], GenericConst) and isinstance(room, tirx.IntImm):
        room = max(1, min(int(room), given[0].value.numpy().item()))
    is_centred, has_lowest = bool(attrs.get("center_point_box", 0)), given[2] is not None
    kept = builder.emit_te(
        selection.non_max_suppression, boxes, scores, *limits, is_centred, has_lowest, room
    )
    return _filled_rows(builder, kept)


_CONVERTERS: dict[str, _Converter] = {
    "Compress": _compress,
    "NonMaxSuppression": _suppress,
    "NonZero": _nonzero,
    "Shape": _shape,
    "TopK": _top_k,
}
_WITH_COMPUTED_SHAPE: dict[str, _Converter] = {
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Reshape": _reshape,
}


def converter_of(operator: str, inputs: _Inputs) -> _Converter | None:
    """None where TVM's own serves."""
    if operator in _WITH_COMPUTED_SHAPE and not isinstance(list(inputs)[-1], GenericConst):
        return _WITH_COMPUTED_SHAPE[operator]
    is_open = any(x is not None and symbolic_sizes(x) and shape_of(x) is None for x in inputs)
    if operator == "Slice" and is_open:
        has_fixed_bounds = all(isinstance(x, GenericConst | None) for x in list(inputs)[1:])
        return _slice if has_fixed_bounds else None
    if operator == "Concat" and is_open:
        return _concat
    return _CONVERTERS.get(operator)
