"""The rough form of GELU, which serves results that are rounded to bytes."""

import numpy as np
from scipy.special import ndtr

from helpers.compiling import Compiled
from helpers.graphs import Builder


def test_it_is_within_the_checks_tolerance_at_fine_steps():
    x = np.linspace(-7, 7, 64 * 512, dtype=np.float32).reshape(64, 512)
    g, grids = Builder(), [(1e-5, 128), (1e-3, 200), (0.03, 10)]
    source = g.input(x.shape)
    outputs = (g.quantize(g("Gelu", source), scale, zero) for scale, zero in grids)
    compiled = Compiled(g.model(*outputs))
    assert compiled.count("gelu + quantize") == len(grids)
    exact = x * ndtr(x.astype(np.float64))
    for stored, (scale, zero) in zip(compiled(x), grids, strict=True):
        error = abs(stored - np.clip(exact / scale + zero, 0, 255))
        assert (error <= 0.5 + (2e-6 + 2e-4 * abs(exact)) / scale).all()
