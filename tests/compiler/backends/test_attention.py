"""Attention as one kernel, in the forms that exporters write, against ONNX Runtime."""

import numpy as np
import pytest

from helpers.compiling import Compiled
from helpers.graphs import Builder, attention, reference


def test_on_every_instruction_set(machine):
    model, x = attention(), np.random.default_rng(0).standard_normal((2, 21, 48), np.float32)
    compiled = Compiled(model, machine, batch=2)
    assert compiled.count("attention in tiles") == 1 and not compiled.count("TVM's lowering")
    np.testing.assert_allclose(compiled(x), reference(model, x)[0], atol=2e-5)


@pytest.mark.parametrize(
    ("leading", "queries", "keys", "sizes", "mask"),
    [
        ((2, 3), 5, 37, (10, 7), (2, 1, 1, 37)),
        ((4,), 19, 16, (32, 48), (19, 16)),
        ((1, 2), 1, 3, (4, 4), (2, 1, 1)),
    ],
)
def test_any_sizes_masks_and_rows_that_are_all_masked(leading, queries, keys, sizes, mask):
    rng, g = np.random.default_rng(0), Builder()
    shapes = [
        (*leading, *each) for each in ((queries, sizes[0]), (sizes[0], keys), (keys, sizes[1]))
    ]
    arrays = [rng.standard_normal(shape, np.float32) for shape in (*shapes, mask)]
    arrays[3][rng.random(mask) < 0.3] = arrays[3][0] = -np.inf
    query, key, value, added = (g.input(each.shape) for each in arrays)
    shares = g("Softmax", g("Add", g("MatMul", g("Mul", query, 0.7), key), added))
    model = g.model(g("MatMul", g("Where", g("IsNaN", shares), 0, shares), value))
    compiled = Compiled(model)
    assert compiled.count("attention in tiles") == 1
    np.testing.assert_allclose(compiled(*arrays), reference(model, *arrays)[0], atol=2e-5)


def test_shares_that_are_needed_elsewhere_are_kept():
    g, x = Builder(), np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
    given = g.input(x.shape)
    shares = g("Softmax", g("MatMul", given, given))
    model = g.model(g("MatMul", shares, given), shares)
    compiled = Compiled(model)
    assert not compiled.count("attention in tiles")
    np.testing.assert_allclose(compiled(x), reference(model, x), atol=2e-5)


def test_a_mask_for_each_window_is_added_in_the_kernel():
    rng, g = np.random.default_rng(0), Builder()
    images, windows, heads, tokens = 2, 3, 2, 19
    x = rng.standard_normal((images * windows, heads, tokens, 8), np.float32)
    given, square = g.input(x.shape), [heads, tokens, tokens]
    scores = g("MatMul", given, g("Transpose", given, perm=[0, 1, 3, 2]))
    scores = g("Add", scores, rng.normal(size=square))
    parted = g("Reshape", scores, g.constant([-1, windows, *square], "int64"))
    masked = g("Add", parted, -100 * (rng.random((1, windows, 1, tokens, tokens)) < 0.4))
    shares = g("Softmax", g("Reshape", masked, g.constant([-1, *square], "int64")))
    model = g.model(g("MatMul", shares, given))
    compiled = Compiled(model)
    assert compiled.count("attention in tiles") == 1
    np.testing.assert_allclose(compiled(x), reference(model, x)[0], atol=1e-4)
