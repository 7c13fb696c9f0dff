"""Outputs are compared in chunks, which must lose nothing in the last one."""

import numpy as np
import pytest

from bitsweep.support.numerics import is_silent, mismatch, relative_error

WANT = np.random.default_rng(0).standard_normal((3, 37, 1001), np.float32)


def ending_in(value, array=WANT):
    changed = array.copy()
    changed[-1, -1, -1] = value
    return changed


def test_the_relative_error_is_that_of_the_whole():
    got = ending_in(50) * np.float32(1.001)
    expected = np.linalg.norm(np.float64(got) - WANT) / np.linalg.norm(np.float64(WANT))
    assert relative_error([got], [WANT]) == pytest.approx(expected, 1e-12)


@pytest.mark.parametrize("value", [9, np.nan, np.inf])
def test_the_last_value_counts(value):
    assert "at [2, 36, 1000]" in mismatch(ending_in(value), WANT)
    assert "at [2, 36, 1000]" in mismatch(WANT, ending_in(value))
    assert mismatch(ending_in(value), ending_in(value)) is None
    assert relative_error([ending_in(value)], [WANT]) > 0.01
    assert relative_error([ending_in(value)], [ending_in(value)]) == 0


def test_one_value_ends_the_silence():
    assert is_silent(0 * WANT) and not is_silent(ending_in(1, 0 * WANT))
