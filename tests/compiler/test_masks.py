"""Logic on masks, and rows that are fully masked."""

import numpy as np
import pytest
from onnx import TensorProto

from helpers.compiling import Compiled
from helpers.graphs import Builder

_LOGIC = {"Not": np.logical_not, "And": np.logical_and, "Or": np.logical_or}
_LOGIC |= {"Xor": np.logical_xor, "Equal": np.equal}


@pytest.mark.parametrize("operator", _LOGIC)
@pytest.mark.parametrize("is_stored", [False, True])
def test_logic_on_masks(operator, is_stored):
    rng, g = np.random.default_rng(0), Builder()
    x, flags = rng.normal(size=(3, 16)).astype(np.float32), rng.random((3, 16)) > 0.5
    values, given = g.input(x.shape), g.input(x.shape, "bool")
    count = 1 if operator == "Not" else 2

    def mask():
        """A node of its own for each reader, which TVM then fuses with that one."""
        computed = g("Less", values, 0.0)
        return g(operator, *((given, computed) if is_stored else (computed, given))[:count])

    counts = g("ReduceSum", g("Cast", mask(), to=TensorProto.INT64), g.constant([0], "int64"))
    outputs = g("Cast", mask(), to=TensorProto.FLOAT), g("Where", mask(), values, 7.0), counts
    want = _LOGIC[operator](*((flags, x < 0) if is_stored else (x < 0, flags))[:count])
    numbers, picked, counted = Compiled(g.model(*outputs), passes="O3").once(x, flags)
    np.testing.assert_array_equal(numbers, want)
    np.testing.assert_array_equal(picked, np.where(want, x, 7))
    np.testing.assert_array_equal(counted[0], want.sum(axis=0))


@pytest.mark.parametrize(("operator", "sign"), [("ArgMax", -1), ("ArgMin", 1)])
@pytest.mark.parametrize(("takes_last", "winners"), [(0, [0, 0, 1]), (1, [2, 2, 1])])
def test_a_fully_masked_row_has_a_winner_within_it(operator, sign, takes_last, winners):
    g, most = Builder(), np.finfo(np.float32).max
    x = sign * np.array([[np.inf] * 3, [most] * 3, [np.inf, 5, 6]], np.float32)
    model = g.model(g(operator, g.input([3, 3]), axis=1, keepdims=0, select_last_index=takes_last))
    assert Compiled(model, passes="O3").once(x).tolist() == winners
