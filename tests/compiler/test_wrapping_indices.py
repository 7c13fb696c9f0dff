"""Loops with an index such as `i % 4`, which LLVM 22's loop vectorizer reads as `i`."""

import numpy as np
import pytest

from helpers.compiling import Compiled
from helpers.graphs import Builder

PATTERN = np.arange(20, dtype=np.float32).reshape(5, 4)
REPEATS = 4, 64


@pytest.mark.parametrize("passes", ["O0", "O3"])
def test_a_tiled_input(passes):
    # The generic schedule finds no vector that divides a prime width.
    g, width = Builder(), 197
    tiled = g("Tile", g.input(PATTERN.shape), g.constant(REPEATS, "int64"))
    cut = g("Slice", tiled, *(g.constant([each], "int64") for each in (0, width, 1)))
    expected = np.tile(PATTERN, REPEATS)[:, :width]
    model = g.model(g("Add", cut, g.input(expected.shape)))
    result = Compiled(model, passes=passes)(PATTERN, np.zeros_like(expected))
    np.testing.assert_array_equal(result, expected)


def test_a_tiled_constant():
    """TVM folds it with a target of its own."""
    g, expected = Builder(), np.tile(PATTERN, REPEATS)
    tiled = g("Tile", PATTERN, g.constant(REPEATS, "int64"))
    model = g.model(g("Add", g.input(expected.shape), tiled))
    np.testing.assert_array_equal(Compiled(model)(np.zeros_like(expected)), expected)
