"""The operators that read or write where a value tells them to."""

from math import prod

import numpy as np
from tvm import relax
from tvm.ir import Expr, GenericConst
from tvm.relax import op

from bitsweep.compiler.frontend.guards.checker import Checker, Operands
from bitsweep.compiler.ir.graph import dtype_of, shape_of, sizes_of

_FARTHEST_GRID, _FARTHEST_BOX = 2.0**14, 2.0**24
"""Far outside any image, but not so far that a pixel's number overflows int32."""


def gather(check: Checker, operands: Operands) -> None:
    operands[1] = check.index(operands[1], operands[0], check.attrs.get("axis", 0))


def elements(check: Checker, operands: Operands) -> None:
    data, axis = operands[0], check.attrs.get("axis", 0) % operands[0].ty.ndim
    axes = range(data.ty.ndim)
    indices = check.fitting(operands[1], [other for other in axes if other != axis], data)
    if operands[2:]:
        indices = check.matching(indices, axes, operands[2], *axes)
    operands[1] = check.index(indices, data, axis)


def gather_nd(check: Checker, operands: Operands) -> None:
    batch = range(check.attrs.get("batch_dims", 0))
    indices = check.matching(operands[1], batch, operands[0], *batch)
    operands[1] = _coordinates(check, indices, operands[0], len(batch))


def scatter_nd(check: Checker, operands: Operands) -> None:
    operands[1] = _coordinates(check, operands[1], operands[0], 0)


def _coordinates(check: Checker, indices: Expr, data: Expr, first_axis: int) -> Expr:
    depth = int(list(indices.ty.shape.values)[-1])
    columns = [_column(check, indices, axis) for axis in range(depth)]
    checked = [
        check.index(column, data, axis, f"an index into axis {axis}")
        for axis, column in enumerate(columns, first_axis)
    ]
    if all(after is before for after, before in zip(checked, columns, strict=True)):
        return indices
    return check.typed(op.concat(checked, indices.ty.ndim - 1))


def _column(check: Checker, table: Expr, number: int) -> Expr:
    if isinstance(table, GenericConst):
        return relax.const(table.value.numpy()[..., number : number + 1], dtype_of(table))
    return check.typed(op.strided_slice(table, [table.ty.ndim - 1], [number], [number + 1]))


def unpool(check: Checker, operands: Operands) -> None:
    window = np.array(check.attrs["kernel_shape"])
    strides = np.array(check.attrs.get("strides", 1))
    pads = np.reshape(check.attrs.get("pads", [0, 0] * len(window)), (2, -1)).sum(0)
    images, channels, *sizes = sizes_of(operands[0])
    plane = prod(((np.array(sizes) - 1) * strides + window - pads).tolist())
    operands[1] = check.within(operands[1], 0, images * channels * plane, "an index")


def grid_sample(check: Checker, operands: Operands) -> None:
    data, grid = operands
    is_reflected = check.attrs.get("padding_mode") == b"reflection"
    if is_reflected and check.attrs.get("align_corners") and shape_of(data) is None:
        is_thin = op.less(check.sizes(data, 2), relax.const(2, "int64"))
        grid = check.refuse(is_thin, "the image", "is too small to be reflected", grid)
    operands[1] = _near(check, check.matching(grid, [0], data, 0), _FARTHEST_GRID)


def roi_align(check: Checker, operands: Operands) -> None:
    data, boxes, images = operands
    operands[1] = _near(check, check.matching(boxes, [0], images, 0), _FARTHEST_BOX)
    operands[2] = check.within(images, 0, check.size(data, 0), "an image's index")


def roi_pool(check: Checker, operands: Operands) -> None:
    rows = _near(check, operands[1], _FARTHEST_BOX)
    images = op.astype(_column(check, rows, 0), "int64")
    images = check.within(images, 0, check.size(operands[0], 0), "an image's index")
    boxes = op.strided_slice(rows, [1], [1], [5])
    operands[1] = check.typed(op.concat([op.astype(images, dtype_of(rows)), boxes], 1))


def _near(check: Checker, coordinates: Expr, farthest: float) -> Expr:
    """The integer of a NaN or a huge number is undefined."""
    if dtype_of(coordinates) == "float16":
        farthest = min(farthest, float(np.finfo(np.float16).max))
    is_nan = op.isnan(op.astype(coordinates, "float32"))
    numbers = op.where(is_nan, relax.const(0, dtype_of(coordinates)), coordinates)
    return check.refuse(is_nan, "a coordinate", "is NaN", op.clip(numbers, -farthest, farthest))
