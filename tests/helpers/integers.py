"""An integer convolution whose float outputs are its exact sums."""

import numpy as np

from helpers.graphs import Builder, exact_convolution
from helpers.shapes import draw_convolution


def exact_case(rng, kind, source_bits=8, weight_bits=8):
    """The model, its input, and NumPy's result."""
    shape, size, attributes = draw_convolution(rng, kind)
    top, g = 2**source_bits - 1, Builder()
    x, zero = rng.integers(0, top + 1, shape), int(rng.integers(0, top + 1))
    weights = rng.integers(-(2 ** (weight_bits - 1)), 2 ** (weight_bits - 1), size)
    source = g.round_trip(g("Clip", g.input(shape), -zero, top - zero), 1, zero)
    model = g.model(g("Conv", source, g.dequantize(weights, 1, 0, "int8"), **attributes))
    expected = exact_convolution(x - zero, weights, **attributes)
    return model, (x - zero).astype(np.float32), expected.astype(np.float32)
