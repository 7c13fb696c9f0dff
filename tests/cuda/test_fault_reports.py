"""A GPU's guards keep its kernels in bounds, and the host says which of them failed."""

import numpy as np
import pytest

from helpers.cuda import Emulated, without_nvcc  # noqa: F401
from helpers.graphs import Builder


@pytest.mark.usefixtures("without_nvcc")
def test_a_fault_is_named_and_the_next_run_is_right():
    g, table = Builder(), np.arange(20, dtype=np.float32).reshape(5, 4)
    ids, divisors = g.input([1, 2], "int64"), g.input([1, 2], "int64")
    compiled = Emulated(g.model(g("Gather", table, g("Div", ids, divisors))), passes="O3")
    with pytest.raises(ValueError, match=f"Gather .* is {2**40}, .* at least -5 and below 5"):
        compiled(np.array([[0, 2**40]]), np.array([[1, 1]]))
    with pytest.raises(ValueError, match=r"divisor of Div .* is 0"):
        compiled(np.array([[0, 2**40]]), np.array([[1, 0]]))
    result = compiled(np.array([[9, 5]]), np.array([[2, -1]]))
    np.testing.assert_array_equal(result, table[None, [4, -5]])
