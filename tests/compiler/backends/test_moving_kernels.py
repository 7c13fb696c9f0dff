"""Resampling, picking channels and group norm, against ONNX Runtime, in the blocked layout."""

import numpy as np
import pytest

from bitsweep.graph.rewrites.exact_norms import with_exact_norms
from helpers.compiling import Compiled
from helpers.graphs import Builder, reference

SCALE, ZERO = 0.03, 120


def blocked(g, tensor):
    """The same values, as a kernel's result."""
    return g("MaxPool", tensor, kernel_shape=[1, 1])


def integers(g, *values):
    return g.constant(values, "int64")


def resize(scales, **attributes):
    return lambda g, x: g("Resize", x, "", [1, 1, *scales], **attributes)


def sliced(axis, first, end, step=1):
    return lambda g, x: g("Slice", x, *(integers(g, each) for each in (first, end, axis, step)))


def shuffled(g, x, groups=2):
    by_group = g("Reshape", x, integers(g, 0, groups, -1, 5, 7))
    return g("Reshape", g("Transpose", by_group, perm=[0, 2, 1, 3, 4]), integers(g, 0, -1, 5, 7))


MOVES = {
    "nearest": ("resample", resize((2, 3))),
    "bilinear": ("resample", resize((2, 2.5), mode="linear")),
    "corners": (
        "resample",
        resize((3, 2), mode="linear", coordinate_transformation_mode="align_corners"),
    ),
    "smaller": ("resample", resize((0.5, 0.6), mode="linear", antialias=1)),
    "cubic": ("resample", resize((1, 2), mode="cubic")),
    "crop": ("resample", lambda g, x: sliced(3, 6, 0, -2)(g, sliced(2, 1, 4)(g, x))),
    "mirror": (
        "resample",
        lambda g, x: g("Pad", x, integers(g, 0, 0, 2, 1, 0, 0, 0, 3), mode="reflect"),
    ),
    "whole blocks": ("pick", sliced(1, 16, 36)),
    "across blocks": ("pick", sliced(1, 5, 30)),
    "backwards": ("pick", sliced(1, 33, 2, -2)),
    "gather": ("pick", lambda g, x: g("Gather", x, integers(g, 3, -1, 3, 20), axis=1)),
    "channel shuffle": ("pick", lambda g, x: shuffled(g, x, 3)),
    "pixel shuffle": ("pick", lambda g, x: g("DepthToSpace", x, blocksize=2, mode="CRD")),
    "depth to space": ("pick", lambda g, x: g("DepthToSpace", x, blocksize=3)),
}


def run(g, result, *inputs, kernels, passes="O3"):
    """Only the inputs and the result may change their layout."""
    model = g.model(result)
    compiled = Compiled(model, passes=passes)
    assert {name: compiled.count(f"{name}_") for name in kernels} == kernels
    if kernels:
        assert compiled.count("layout change") == len(inputs) + 1
    return compiled(*inputs), reference(with_exact_norms(model), *inputs)[0]


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("is_integer", [False, True])
@pytest.mark.parametrize("name", MOVES)
def test_a_move_is_one_kernel(name, is_integer):
    (kernel, move), g, x = MOVES[name], Builder(), normal(2, 36, 5, 7)
    source = blocked(g, g.input(x.shape))
    result = move(g, g.round_trip(source, SCALE, ZERO) if is_integer else source)
    # The padding that the pooling reads is written by the move's kernel.
    padded = {"kernel_shape": [1, 2], "pads": [0, 1, 0, 0], "count_include_pad": 1}
    got, expected = run(g, g("AveragePool", result, **padded), x, kernels={kernel: 1})
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize(("name", "width"), [("bilinear", 4), ("nearest", 7), ("crop", 7)])
def test_a_resampling_that_ends_the_model_writes_its_plain_layout(name, width):
    g, x = Builder(), normal(2, 21, 5, width)
    model = g.model(MOVES[name][1](g, blocked(g, g.input(x.shape))))
    compiled = Compiled(model, passes="O3")
    # Rows narrower than a vector are unpacked by a kernel of their own.
    assert compiled.count("layout change") == 1 + (name == "crop")
    np.testing.assert_allclose(compiled(x), reference(model, x)[0], atol=1e-5)


@pytest.mark.parametrize("rounded", ["", "a", "ab", "abj", "js"])
def test_concat_shuffle_and_split_are_one_kernel_for_each_half(rounded):
    g, inputs = Builder(), normal(2, 1, 29, 5, 7)

    def stored(name, value):
        return g.round_trip(value, SCALE + ord(name) / 1e4, ZERO) if name in rounded else value

    parts = (stored(name, blocked(g, g.input(inputs[0].shape))) for name in "ab")
    mixed = stored("s", shuffled(g, stored("j", g("Concat", *parts, axis=1))))
    first = g("Split", mixed, axis=1, num_outputs=2)
    g.nodes[-1].output.append("second")
    result = g("Sub", blocked(g, first), "second")
    got, expected = run(g, result, *inputs, kernels={"pick": 2, "concat": 0})
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_concat_reads_integers_beside_floats():
    g, inputs = Builder(), normal(2, 1, 21, 3, 4)
    one, other = (blocked(g, g.input(each.shape)) for each in inputs)
    joined = g("Concat", g.round_trip(one, SCALE, ZERO), other, axis=1)
    np.testing.assert_allclose(*run(g, joined, *inputs, kernels={"concat": 1}), atol=1e-5)


@pytest.mark.parametrize(
    "move",
    [
        lambda g, x: g("Reshape", g("Transpose", x, perm=[0, 1, 3, 2]), integers(g, 2, 36, 5, 7)),
        lambda g, x: g("Reshape", g("Transpose", x, perm=[1, 0, 2, 3]), integers(g, 2, 36, 5, 7)),
        sliced(0, 1, -3, -1),
        lambda g, x: g("Gather", x, integers(g, 1, 1), axis=0),
    ],
)
def test_other_moves_are_not_taken_for_these(move):
    g, x = Builder(), normal(2, 36, 5, 7)
    np.testing.assert_array_equal(*run(g, move(g, blocked(g, g.input(x.shape))), x, kernels={}))


@pytest.mark.parametrize("passes", ["O1", "O3"])
@pytest.mark.parametrize(
    ("shape", "groups"), [((2, 40, 9, 70), 8), ((1, 21, 64, 64), 21), ((3, 32, 50), 1)]
)
def test_group_norm_as_torch_writes_it_on_values_far_from_zero(shape, groups, passes):
    g, x = Builder(), normal(*shape) + np.float32(300)
    source, (gain, shift) = g.input(shape), normal(2, groups)
    if groups == shape[1]:
        result = g("InstanceNormalization", source, gain, shift)
    else:
        grouped = g("Reshape", source, integers(g, 0, groups, -1))
        result = g("Reshape", g("InstanceNormalization", grouped, gain, shift), integers(g, *shape))
    result = g("Relu", g("Mul", result, normal(shape[1], *[1] * len(shape[2:]))))
    kernels = {"group_norm": 1} if passes == "O3" else {}
    got, expected = run(g, result, x, kernels=kernels, passes=passes)
    np.testing.assert_allclose(got, expected, atol=1e-4 if kernels else 2e-2)


def test_onnxs_own_group_norm():
    g, x = Builder(), normal(2, 24, 3, 5)
    result = g("GroupNormalization", g.input(x.shape), *normal(2, 24), num_groups=4, epsilon=0.1)
    np.testing.assert_allclose(*run(g, result, x, kernels={"group_norm": 1}), atol=1e-5)


def focus(g, x, rounds):
    rows = [sliced(2, first, 99, 2)(g, x) for first in (0, 1)]
    parts = [sliced(3, first, 99, 2)(g, part) for first in (0, 1) for part in rows]
    if rounds:
        parts = [g.round_trip(part, SCALE * (1 + n), ZERO - n) for n, part in enumerate(parts)]
    return g("Concat", *parts, axis=1)


@pytest.mark.parametrize(
    ("move", "count"),
    [
        (lambda g, x: focus(g, x, rounds=False), 1),
        (lambda g, x: focus(g, x, rounds=True), 1),
        (lambda g, x: g("SpaceToDepth", x, blocksize=3), 1),
        (lambda g, x: g("Concat", *[sliced(3, 0, 99, 2)(g, x)] * 2, axis=1), 0),
    ],
)
def test_space_to_depth_reads_the_plain_input(move, count):
    g, x = Builder(), normal(2, 3, 6, 30)
    model = g.model(blocked(g, move(g, g.input(x.shape))))
    compiled = Compiled(model, passes="O3")
    np.testing.assert_allclose(compiled(x), reference(model, x)[0], atol=1e-5)
    assert compiled.count("space_to_depth") == count
    assert not (count and compiled.count("TVM's"))


@pytest.mark.parametrize("transposed", ["before", "after", "never"])
def test_a_detectors_heads_are_joined_by_one_kernel(transposed):
    g, inputs = Builder(), [normal(2, 21, 5, 4), 2 * normal(2, 21, 3, 1)]
    parts = [blocked(g, g.input(x.shape)) for x in inputs]
    if transposed == "before":
        parts = [g("Transpose", part, perm=[0, 2, 3, 1]) for part in parts]
        joined = g("Concat", *(g("Reshape", x, integers(g, 2, -1, 7)) for x in parts), axis=1)
    else:
        joined = g("Concat", *(g("Reshape", x, integers(g, 2, 21, -1)) for x in parts), axis=2)
    if transposed == "after":
        joined = g("Transpose", joined, perm=[0, 2, 1])
    model = g.model(g("Sigmoid", g("Add", joined, 1.0)))
    compiled = Compiled(model, passes="O3")
    np.testing.assert_allclose(compiled(*inputs), reference(model, *inputs)[0], atol=1e-6)
    assert compiled.count("heads_2") == (transposed != "never")


@pytest.mark.parametrize(("stride", "dilation", "is_integer"), [(1, 1, True), (2, 2, False)])
def test_a_large_max_pool_takes_columns_and_then_rows(stride, dilation, is_integer):
    g, x = Builder(), normal(2, 20, 15, 17) - 3
    source = g.round_trip(g.input(x.shape), SCALE, 200) if is_integer else g.input(x.shape)
    window = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [3, 4, 2, 1]}
    model = g.model(g("MaxPool", source, kernel_shape=[7, 9], ceil_mode=1, **window))
    np.testing.assert_allclose(Compiled(model)(x), reference(model, x)[0], atol=1e-5)
