"""Slices of an axis whose size only a run shows, against NumPy's."""

import numpy as np
import pytest

from bitsweep.results.model import SizeRange
from helpers.compiling import Compiled
from helpers.graphs import Builder

FAR, FARTHEST = 2**31 - 1, 2**63 - 1
BOUNDS = [
    (0, FAR, 1),
    (1, FARTHEST, 1),
    (0, 3, 1),
    (-2, FAR, 1),
    (2, -2, 1),
    (1, FAR, 2),
    (-1, -FARTHEST - 1, -1),
    (3, 0, -2),
]


def sliced(g, x, *bounds):
    first, end, step = (g.constant([bound], "int64") for bound in bounds)
    return g("Slice", x, first, end, g.constant([0], "int64"), step)


def selection(g, count):
    """The scores over 0.5 and their indices, as columns."""
    scores = g.input([count])
    indices = g("Transpose", g("NonZero", g("Greater", scores, 0.5)))
    return g("Cast", indices, to=1), g("Gather", scores, indices)


@pytest.mark.parametrize("end", [FAR, 100])
def test_selected_scores_are_sliced_and_joined_with_their_indices(end):
    g = Builder()
    indices, scores = selection(g, 3)
    model = g.model(g("Concat", indices, sliced(g, scores, 0, end, 1), axis=1))
    got = Compiled(model)(np.float32([0.9, 0.1, 0.7]))
    np.testing.assert_array_equal(got, np.float32([[0, 0.9], [2, 0.7]]))


def test_any_slice_of_a_selection_is_joined():
    g = Builder()
    columns = selection(g, 7)
    tables = [g("Concat", *(sliced(g, x, *bounds) for x in columns), axis=1) for bounds in BOUNDS]
    compiled = Compiled(g.model(*tables, g("Concat", *tables, axis=0)))
    for kept in range(8):
        scores = np.float32(np.linspace(0.6, 0.9, 7) * (np.arange(7) >= 7 - kept))
        table = np.float32(np.stack([np.arange(7), scores], 1)[scores > 0.5])
        expected = [table[slice(*bounds)] for bounds in BOUNDS]
        for got, want in zip(compiled(scores), [*expected, np.concatenate(expected)], strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_any_slice_of_a_range():
    g = Builder()
    x = g.input(["length", 2])
    parts = [sliced(g, x, *bounds) for bounds in BOUNDS]
    ranges = {"length": SizeRange(low=1, high=9, usual=5)}
    compiled = Compiled(g.model(*parts, g("Concat", *parts, axis=0)), ranges=ranges)
    for length in range(1, 10):
        table = np.arange(2 * length, dtype="f4").reshape(-1, 2)
        expected = [table[slice(*bounds)] for bounds in BOUNDS]
        for got, want in zip(compiled(table), [*expected, np.concatenate(expected)], strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_selections_of_unequal_sizes_are_not_joined():
    g = Builder()
    indices, scores = selection(g, 3)
    compiled = Compiled(g.model(g("Concat", indices, sliced(g, scores, 0, 1, 1), axis=1)))
    assert compiled.once(np.float32([0, 0, 1])).tolist() == [[2, 1]]
    with pytest.raises((ValueError, RuntimeError), match="shape"):
        compiled.once(np.float32([1, 1, 1]))
