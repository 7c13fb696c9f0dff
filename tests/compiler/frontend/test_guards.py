"""Indices, divisors and sizes that are computed from inputs: right if valid, and else an error."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from bitsweep.results.model import SizeRange
from helpers.compiling import Compiled
from helpers.graphs import Builder, reference

RNG = np.random.default_rng(0)
TABLE = RNG.standard_normal((5, 4), np.float32)
IMAGE = RNG.standard_normal((1, 2, 4, 4), np.float32)
LOWEST, HIGHEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


def longs(g, *values):
    return [g.constant(value, "int64") for value in values]


def kept(g, x):
    """The positive numbers of a vector."""
    return g("Compress", x, g("Greater", x, 0), axis=0)


def offset_ids(g, ids):
    return g("Gather", TABLE, g("Add", ids, *longs(g, 2)))


def counted_mask(g, mask):
    return g("Gather", TABLE, g("CumSum", mask, *longs(g, 0)))


def cast_floats(g, x):
    return g("Gather", TABLE, g("Cast", x, to=TensorProto.INT64))


def spread_elements(g, ids):
    return g("GatherElements", TABLE, g("Expand", ids, *longs(g, [5, 2])), axis=1)


def gather_nd(g, places):
    return g("GatherND", TABLE, places)


def scatter_elements(g, places):
    return g("ScatterElements", TABLE, places, np.ones((1, 4)))


def scatter_nd(g, places):
    return g("ScatterND", TABLE, places, [7, 8])


def unpool(g, places):
    places = g("Reshape", places, *longs(g, [1, 1, 1, 2]))
    return g("MaxUnpool", [[[[1, 2]]]], places, kernel_shape=[2, 2], strides=[2, 2])


def grid_sample(g, grid):
    return g("GridSample", IMAGE, g("Reshape", grid, *longs(g, [1, 1, 2, 2])))


def roi_align(g, images):
    return g("RoiAlign", IMAGE, [[0, 0, 2, 3]], images, sampling_ratio=2)


def roi_pool(g, rows):
    return g("MaxRoiPool", IMAGE, rows, pooled_shape=[1, 1])


def divide(g, divisors):
    return g("Div", *longs(g, [7, -7, 7]), divisors)


def remainder(g, divisors):
    return g("Mod", *longs(g, [7, -7, 7]), divisors)


def top_k(g, k):
    return _top_k(g, TABLE, k)


def _top_k(g, x, k):
    name = g("TopK", x, k)
    g.nodes[-1].output.append(f"{name}_places")
    return name


def top_two(g, x):
    return _top_k(g, kept(g, x), *longs(g, [2]))


def reshape(g, shape):
    return g("Reshape", TABLE, shape)


def expand(g, shape):
    return g("Expand", TABLE[:1], shape)


def filled(g, shape):
    return g("ConstantOfShape", shape)


def tile(g, repeats):
    return g("Tile", TABLE, repeats)


def steps(g, numbers):
    return g("Range", *(g("Gather", numbers, *longs(g, at)) for at in range(3)))


def cut(g, numbers):
    start, end, step = (g("Gather", numbers, *longs(g, [at])) for at in range(3))
    return g("Slice", TABLE, start, end, *longs(g, [0]), step)


def added_picks(g, x):
    return g("Add", kept(g, x), kept(g, g("Neg", x)))


def scattered_picks(g, x):
    places = g("Squeeze", g("NonZero", g("Greater", x, 0)), *longs(g, [0]))
    return g("ScatterElements", x, places, kept(g, g("Neg", x)))


def squeeze(g, axes):
    return g("Squeeze", g("Add", TABLE[None], g("Cast", axes, to=TensorProto.FLOAT)), axes)


def unsqueeze(g, axes):
    return g("Unsqueeze", TABLE, axes)


def compress(g, x):
    return g("Compress", [1, 2], g("Greater", x, 0), axis=0)


def product_of_picks(g, x):
    return g("MatMul", kept(g, x), kept(g, g("Neg", x)))


def dense_of_picks(g, x):
    return g("Gemm", g("Unsqueeze", kept(g, x), *longs(g, [0])), TABLE[:, :2], transB=1)


def mean_of_picks(g, x):
    return g("ReduceMean", g("Cast", kept(g, x), to=TensorProto.INT32))


def branch(g, ids):
    def side(name, table):
        node = helper.make_node("Gather", [g.constant(table), ids], [name])
        result = helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None])
        return helper.make_graph([node], name, [], [result])

    is_odd = g("Cast", g("Mod", ids, *longs(g, 2)), to=TensorProto.BOOL)
    return g("If", is_odd, then_branch=side("wide", TABLE), else_branch=side("thin", TABLE[:, :2]))


# A graph, its input's type, valid inputs, and others with what the error says.
CASES = [
    (
        offset_ids,
        "int64",
        [[2, -7]],
        {
            r"Gather 'gather1' \(from the input 'input0'\) is 5, .* least -5 and below 5": [0, 3],
            "is -6,": [-8, 0],
            f"is {LOWEST + 2},": [0, LOWEST],
        },
    ),
    (counted_mask, "int32", [[1, 1, 0, 1, 1]], {"is 5,": [1, 1, 1, 1, 1]}),
    (cast_floats, "float32", [[4.9, -1]], {"is 1000000,": [1e6, 0]}),
    (spread_elements, "int64", [[3, -4]], {"is 4, .* below 4": [4, 0]}),
    (gather_nd, "int64", [[[4, 3], [-5, -4]]], {"axis 1 .* is 4,": [[4, 4], [0, 0]]}),
    (scatter_elements, "int32", [[[4, -5, 0, 1]]], {"is -6,": [[0, 0, -6, 0]]}),
    (scatter_nd, "int64", [[[4, 3], [-5, -4]]], {"axis 0 .* is 5,": [[0, 0], [5, 0]]}),
    (unpool, "int64", [[0, 7]], {"is 8,": [0, 8]}),
    (grid_sample, "float32", [[0.3, -0.7, 1e6, 0]], {"coordinate .* is NaN": [0, 0, np.nan, 0]}),
    (roi_align, "int64", [[0]], {"image's index .* is 1,": [1]}),
    (roi_pool, "float32", [[[0, 0, 0, 2, 2]]], {"is 3,": [[3, 0, 0, 2, 2]]}),
    (divide, "int64", [[2, 2, -1]], {"divisor of Div .* is 0": [1, 0, 1]}),
    (remainder, "int64", [[-2, 2, -1]], {"divisor of Mod .* is 0": [1, 0, 1]}),
    (top_k, "int64", [[4], [1]], {"k of TopK .* is 5,": [5], "is -1,": [-1]}),
    (top_two, "float32", [[1, 3, 2]], {"more than there are": [1, 0, 0]}),
    (
        reshape,
        "int64",
        [[2, -1], [0, 4]],
        {"does not fit": [3, 7], "not fit": [-1, 3], "is -2,": [-2, -10]},
    ),
    (expand, "int64", [[3, 1]], {"do not broadcast": [1, 5], "too large": [2**55, 4]}),
    (filled, "int64", [[2, 3]], {"too large": [2**32, 2**32], "is -1,": [-1, -1]}),
    (tile, "int64", [[2, 1]], {"too large": [2**31, 2**31]}),
    (steps, "int64", [[9, 2, -3], [3, 1, 1]], {"reach": [0, 5, 0], "limit": [0, HIGHEST, 1]}),
    (
        cut,
        "int64",
        [[-2, 99, 1], [-99, 3, 2], [4, 1, 1], [99, LOWEST, -2], [1, 3, -1], [0, 5, HIGHEST]],
        {"step .* is 0": [0, 5, 0]},
    ),
    (squeeze, "int64", [[-3]], {"another size than 1": [1], "is 3,": [3]}),
    (unsqueeze, "int64", [[0, -1]], {"twice": [0, -4], "is 4,": [0, 4]}),
    (compress, "float32", [[0, 1, 0]], {"picks more than there is": [0, 0, 1]}),
    (product_of_picks, "float32", [[1, 2, -3, -4]], {"do not fit": [1, 2, 3, -4]}),
    (dense_of_picks, "float32", [[1, 2, -3]], {"do not fit": [1, 2, 3]}),
    (mean_of_picks, "float32", [[2, 4, -3]], {"is empty": [0, 0, 0]}),
    (branch, "int64", [[1], [-2]], {"is 7,": [7]}),
    (added_picks, "float32", [[1, 2, -3, -4], [1, 2, 0, -4]], {"broadcast": [1, 2, 0, 0]}),
    (scattered_picks, "float32", [[1, 2, -3, -4]], {"do not fit": [1, 2, 3, -4]}),
]


def model_of(graph, dtype, example):
    g = Builder()
    return g.model(graph(g, g.input(np.shape(example), dtype)))


@pytest.mark.parametrize(
    ("graph", "dtype", "valid", "invalid"), CASES, ids=lambda x: getattr(x, "__name__", "")
)
def test_valid_values_give_onnx_runtimes_answer_and_others_an_error(graph, dtype, valid, invalid):
    model = model_of(graph, dtype, valid[0])
    compiled = Compiled(model, passes="O3", batch=len(valid[0]))
    for cause, values in invalid.items():
        with pytest.raises(ValueError, match=cause):
            compiled.once(np.array(values, dtype))
    for values in (np.array(values, dtype) for values in valid):
        np.testing.assert_allclose(compiled.once(values), *reference(model, values), atol=1e-6)


@pytest.mark.parametrize("passes", ["O0", "O3"])
@pytest.mark.parametrize(("operator", "expected"), [("Div", [LOWEST, -6]), ("Mod", [0, 0])])
def test_the_lowest_integer_over_minus_one_wraps(passes, operator, expected):
    g = Builder()
    model = g.model(g(operator, g.input([1, 2], "int64"), g.input([1, 2], "int64")))
    result = Compiled(model, passes=passes).once(np.array([[LOWEST, 6]]), np.array([[-1, -1]]))
    assert result.tolist() == [expected]


def test_an_open_axis_is_checked_against_its_size_in_each_call():
    g = Builder()
    x, ids = g.input([1, "T"]), g.input([1, 2], "int64", "50% ids")
    model = g.model(g("Gather", x, ids, axis=1), g("Gather", x, *longs(g, 2), axis=1))
    compiled = Compiled(model, passes="O3", ranges={"T": SizeRange(low=1, high=9, usual=4)})
    row = np.array([[5, 6, 7]], np.float32)
    picked, third = compiled.once(row, np.array([[-3, 1]]))
    assert (picked.ravel().tolist(), third.tolist()) == ([5, 6], [7])
    with pytest.raises(ValueError, match=r"ids'\) is 3, and must be at least -3 and below 3"):
        compiled.once(row, np.array([[0, 3]]))
    with pytest.raises(ValueError, match="is 2, and must be at least -2 and below 2"):
        compiled.once(row[:, :2], np.array([[0, 1]]))
