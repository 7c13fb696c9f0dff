"""Layers of one shape share a kernel, whatever their numbers."""

import numpy as np

from helpers.compiling import Compiled
from helpers.graphs import Builder, reference


def test_layers_with_other_zero_points_share_a_kernel_and_keep_their_own_padding():
    rng, g, shape = np.random.default_rng(0), Builder(), (1, 16, 5, 5)
    x = g.round_trip(g.input(shape), 4.0, 128)
    for zero in (90, 120, 150, 128):
        weights = g.dequantize(16 * rng.integers(-1, 2, (16, 16, 3, 3)), 1 / 128, 0, "int8")
        x = g.round_trip(g("Conv", x, weights, pads=[1] * 4), 4.0, zero)
    model, image = g.model(x), rng.integers(-40, 40, shape).astype(np.float32)
    compiled = Compiled(model, passes="O2")
    np.testing.assert_array_equal(compiled(image), reference(model, image)[0])
    context = compiled.context
    first, second, third, last = (
        entry.function for entry in context.implementations if entry.multiply_adds
    )
    assert first == second == third != last
    assert len(context.layouts[first]) == 1
