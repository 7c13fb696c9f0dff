"""The check carries a rounding's doubt into the next layer only for a kernel that has both."""

import tempfile

import numpy as np
import pytest

from bitsweep.measure.checking.outputs import WrongLibraryError
from bitsweep.measure.checking.segments import Segments
from bitsweep.measure.checking.trace import Trace
from bitsweep.results.library import KernelFacts
from helpers.graphs import Builder

SOURCE = np.float32([[2.5, 3.0, 5.0]])
SECOND = np.float32([[1, -2], [3, 5], [-7, 2]])
KERNELS = {
    "single": KernelFacts(layouts=[], computes=True),
    "fused": KernelFacts(layouts=[], computes=True, layers=2),
}


def check(kernel, hidden, decides=False):
    """Of a library whose one kernel rounded the first layer's result to `hidden`."""
    g = Builder()
    rounded = g.round_trip(g("MatMul", g.input([1, 3]), np.eye(3)), 1.0)
    scores, result = g("MatMul", rounded, SECOND), np.float32([hidden]) @ SECOND
    model, outputs = g.model(scores), [result]
    if decides:
        model = g.model(g("ArgMax", scores, axis=1), dtype="int64")
        outputs = [result.argmax(1, keepdims=True)]
    with tempfile.TemporaryFile() as file:
        trace = Trace(KERNELS, file)
        trace.add(kernel, result)
        Segments(model, 1).check([SOURCE], trace, outputs)


@pytest.mark.parametrize("decides", [False, True])
def test_a_fused_kernel_may_round_a_tie_either_way_and_nothing_else(decides):
    check("fused", [2, 3, 5], decides)
    check("fused", [3, 3, 5], decides)
    for hidden in ([4, 3, 5], [2, 4, 5], [2, 3, 4]):
        with pytest.raises(WrongLibraryError, match="its kernel fused"):
            check("fused", hidden, decides)


@pytest.mark.parametrize("hidden", [[2, 3, 5], [3, 3, 5]])
def test_a_kernel_of_one_layer_confirms_no_two(hidden):
    with pytest.raises(WrongLibraryError):
        check("single", hidden)


def test_float_errors_are_not_expected_to_add_up_in_a_fused_kernel():
    """Were all 256 hidden values at the end of their tolerance, the result would be 0.16."""
    g = Builder()
    hidden = g("MatMul", g.input([1, 64]), np.resize([1, -1], (256, 64)).T)
    model = g.model(g("MatMul", hidden, np.ones((256, 1))))

    def check_result(value):
        with tempfile.TemporaryFile() as file:
            trace, result = Trace(KERNELS, file), np.float32([[value]])
            trace.add("fused", result)
            Segments(model, 1).check([np.ones((1, 64), np.float32)], trace, [result])

    check_result(0.01)
    with pytest.raises(WrongLibraryError, match="its kernel fused"):
        check_result(0.05)
