"""The operators that take a size or a divisor from a value, or meet sizes that only a run shows."""

from itertools import combinations

import numpy as np
from tvm import relax
from tvm.ir import Expr, GenericConst
from tvm.relax import op

from bitsweep.compiler.frontend.converters.dynamic import with_common_sizes
from bitsweep.compiler.frontend.guards.checker import Checker, Operands, any_of, integers
from bitsweep.compiler.ir.graph import dtype_of, shape_of
from bitsweep.compiler.ir.ranges import form_of, product

_TOO_MANY = 2**56
"""Elements, of which the bytes might overflow int64. Long before that, the allocation fails."""
_ZERO, _ONE = (relax.const(number, "int64") for number in (0, 1))


def _is_fixed(*operands: Expr | None) -> bool:
    return all(isinstance(operand, GenericConst | None) for operand in operands)


def _real(value: Expr | float) -> Expr:
    if isinstance(value, Expr):
        return op.astype(value, "float64")
    return relax.const(value, "float64")


def _length(vector: Expr) -> int:
    return int(vector.ty.shape[0])


def broadcast(check: Checker, operands: Operands) -> None:
    doubts = []
    for pair in combinations(operands, 2):
        forms = (reversed(form_of(operand) or ()) for operand in pair)
        for back, sizes in enumerate(zip(*forms, strict=False), 1):
            if min(sizes) < 0 and 1 not in sizes and sizes[0] != sizes[1]:
                doubts.append(_clash(*(check.size(operand, -back) for operand in pair)))
    if doubts:
        operands[0] = check.refuse(any_of(*doubts), "the sizes", "do not broadcast", operands[0])


def _clash(one: Expr, other: Expr) -> Expr:
    return op.logical_not(any_of(op.equal(one, other), op.equal(one, _ONE), op.equal(other, _ONE)))


def divide(check: Checker, operands: Operands, is_remainder: bool = False) -> None:
    """x86 traps on a division by zero, and on that of the lowest integer by -1."""
    broadcast(check, operands)
    if "int" not in (dtype := dtype_of(operands[1])) or _is_fixed(*operands):
        return
    if _is_fixed(operands[1]) and not np.isin(operands[1].value.numpy(), (0, -1)).any():
        return
    dividend, divisor = with_common_sizes(check.builder, operands)
    operands[0] = dividend
    one = relax.const(1, dtype)
    is_zero = check.typed(op.equal(divisor, relax.const(0, dtype)))
    safe = op.where(is_zero, one, divisor)
    if not dtype.startswith("u"):
        is_minus_one = check.typed(op.equal(divisor, relax.const(-1, dtype)))
        safe = op.where(is_minus_one, one, safe)
        if not is_remainder:
            operands[0] = check.typed(op.multiply(dividend, op.where(is_minus_one, divisor, one)))
    operands[1] = check.refuse(is_zero, "a divisor", "is 0", safe)


def modulo(check: Checker, operands: Operands) -> None:
    divide(check, operands, is_remainder=True)


def _shape(check: Checker, sizes: Expr, factor: Expr) -> Expr:
    """`factor` holds further sizes that the result may have."""
    sizes = check.within(sizes, 0, _TOO_MANY, "a size")
    count = op.prod(_real(op.maximum(op.concat([sizes, factor]), _ONE)))
    return check.refuse(op.greater(count, _real(_TOO_MANY)), "the result", "is too large", sizes)


def constant_of_shape(check: Checker, operands: Operands) -> None:
    if not _is_fixed(operands[0]):
        operands[0] = _shape(check, operands[0], integers(1))


def tile(check: Checker, operands: Operands) -> None:
    if not _is_fixed(operands[1]):
        operands[1] = _shape(check, operands[1], check.sizes(operands[0]))


def expand(check: Checker, operands: Operands) -> None:
    data, wanted = operands
    shared = min(data.ty.ndim, _length(wanted))
    if _is_fixed(wanted) and shape_of(data) is not None:
        return
    if shared:
        last = op.strided_slice(wanted, [0], [_length(wanted) - shared], [_length(wanted)])
        clashes = _clash(check.sizes(data, data.ty.ndim - shared), last)
        operands[0] = check.refuse(clashes, "the sizes", "do not broadcast", data)
    if not _is_fixed(wanted):
        operands[1] = _shape(check, wanted, check.sizes(data) if data.ty.ndim else integers(1))


def reshape(check: Checker, operands: Operands) -> None:
    data, sizes = operands
    if (_is_fixed(sizes) and shape_of(data) is not None) or not _length(sizes):
        return
    if not _is_fixed(sizes):
        operands[1] = sizes = check.within(sizes, -1, _TOO_MANY, "a size")
    present = check.sizes(data) if data.ty.ndim else integers(1)
    if not check.attrs.get("allowzero"):
        axes = integers(*np.minimum(range(_length(sizes)), _length(present) - 1))
        sizes = check.typed(op.where(op.equal(sizes, _ZERO), op.take(present, axes, 0), sizes))
    count, stated = (check.typed(op.prod(_real(op.abs(x)))) for x in (present, sizes))
    unstated = check.typed(op.sum(op.astype(op.less(sizes, _ZERO), "int64")))
    rest = op.where(op.equal(unstated, _ONE), op.floor(op.divide(count, stated)), _real(1))
    is_bad = any_of(
        op.logical_not(op.equal(op.multiply(stated, rest), count)), op.greater(unstated, _ONE)
    )
    operands[0] = check.refuse(is_bad, "the shape", "does not fit its tensor", data)


def range_(check: Checker, operands: Operands) -> None:
    if _is_fixed(*operands):
        return
    start, limit, step = map(_real, operands)
    count = op.abs(op.divide(op.subtract(limit, start), step))
    is_endless = op.logical_not(op.less(count, _real(_TOO_MANY)))
    operands[2] = check.refuse(is_endless, "the steps", "do not reach their limit", operands[2])


def top_k(check: Checker, operands: Operands) -> None:
    (data, k), axis = operands, check.attrs.get("axis", -1) % operands[0].ty.ndim
    if not _is_fixed(k):
        operands[1] = check.within(k, 0, op.add(check.size(data, axis), _ONE), "k")
    elif not check.can_prove(data.ty.shape[axis] >= k.value.numpy().item()):
        is_short = op.less(check.size(data, axis), k)
        operands[0] = check.refuse(is_short, "k", "is more than there are values", data)


def slice_(check: Checker, operands: Operands) -> None:
    """TVM reads from a start as it is given, and lets an end before it give a negative size."""
    data, starts, ends = operands[:3]
    axes, steps = [*operands, None, None][3:5]
    if _is_fixed(starts, ends, axes, steps):
        return
    count, rank = _length(starts), data.ty.ndim
    axes = integers(*range(count)) if axes is None else axes
    if not _is_fixed(axes):
        axes = _axes(check, axes, rank)
    sizes = check.typed(op.take(check.sizes(data), axes, 0, mode="wrap"))
    steps = integers(*[1] * count) if steps is None else op.astype(steps, "int64")
    steps = check.refuse(op.equal(steps, _ZERO), "a step", "is 0", steps)
    longest = op.add(sizes, _ONE)
    steps = check.typed(op.maximum(op.minimum(steps, longest), op.negative(longest)))
    is_back = check.typed(op.less(steps, _ZERO))
    back = check.typed(op.astype(is_back, "int64"))

    def inside(positions: Expr, lowest: Expr) -> Expr:
        positions = check.typed(op.astype(positions, "int64"))
        positions = op.add(positions, op.where(op.less(positions, _ZERO), sizes, _ZERO))
        return check.typed(op.minimum(op.maximum(positions, lowest), op.subtract(sizes, back)))

    starts, ends = inside(starts, _ZERO), inside(ends, op.negative(back))
    ends = check.typed(op.where(is_back, op.minimum(ends, starts), op.maximum(ends, starts)))
    ends = check.typed(op.where(op.less(ends, _ZERO), op.negative(longest), ends))
    operands[1:] = starts, ends, axes, steps


def _axes(check: Checker, axes: Expr, rank: int) -> Expr:
    """From 0 up."""
    axes = op.floor_mod(check.within(axes, -rank, rank, "an axis"), relax.const(rank, "int64"))
    axes = check.typed(axes)
    same = op.sum(op.astype(op.equal(op.expand_dims(axes, 1), axes), "int64"), 1)
    return check.refuse(op.greater(same, _ONE), "an axis", "is given twice", axes)


def squeeze(check: Checker, operands: Operands) -> None:
    if not _is_fixed(*operands[1:]):
        axes = _axes(check, operands[1], operands[0].ty.ndim)
        is_long = op.not_equal(op.take(check.sizes(operands[0]), axes, 0), _ONE)
        operands[1] = check.refuse(is_long, "an axis", "has another size than 1", axes)


def unsqueeze(check: Checker, operands: Operands) -> None:
    if not _is_fixed(*operands[1:]):
        operands[1] = _axes(check, operands[1], operands[0].ty.ndim + _length(operands[1]))


def compress(check: Checker, operands: Operands) -> None:
    data, mask = operands
    axes = [check.attrs["axis"] % data.ty.ndim] if "axis" in check.attrs else range(data.ty.ndim)
    if check.can_prove(mask.ty.shape[0] <= product([data.ty.shape[axis] for axis in axes])):
        return
    sizes = op.concat([check.size(data, axis) for axis in axes])
    positions = op.cumsum(op.ones_like(mask, "int64"), 0)
    is_past = op.logical_and(mask, op.greater(positions, op.prod(sizes)))
    operands[1] = check.refuse(is_past, "the condition", "picks more than there is", mask)


def matmul(check: Checker, operands: Operands) -> None:
    left, right = operands[:2]
    if shape_of(left) is None or shape_of(right) is None:
        operands[0] = check.matching(left, [-1], right, max(right.ty.ndim - 2, 0))


def gemm(check: Checker, operands: Operands) -> None:
    left_axis, right_axis = 1 - check.attrs.get("transA", 0), check.attrs.get("transB", 0)
    operands[0] = check.matching(operands[0], [left_axis], operands[1], right_axis)


def non_max_suppression(check: Checker, operands: Operands) -> None:
    operands[1] = check.matching(operands[1], [0, 2], operands[0], 0, 1)


def mean(check: Checker, operands: Operands) -> None:
    if "int" in dtype_of(data := operands[0]) and shape_of(data) is None:
        operands[0] = check.refuse(
            op.equal(check.sizes(data), _ZERO), "the input", "is empty", data
        )
