"""A kernel loses the checks of its arguments only where they cannot fail."""

import numpy as np
import pytest
import tvm
from tvm import tirx

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.emit.lowering import PIPELINE
from bitsweep.compiler.emit.native.checked_calls import without_needless_checks
from bitsweep.results.program import Buffer, Entry, Program, Step

RIGHT = (8,), "float32"


def built(calls, requires_positive=False):
    with V.prim_func() as builder:
        values = V.argument("values", 8, "float32")
        with V.body():
            if requires_positive:
                V.require(values[0] > 0, "it must be positive")
            V.store(values, 0, V.splat(1, "float32", 1))
    module = tvm.IRModule({"put": builder.get().with_attr("global_symbol", "put")})
    operands = (Buffer(space="arena", offset=0, shape=shape, dtype=dtype) for shape, dtype in calls)
    steps = [Step(function="put", operands=[operand]) for operand in operands]
    module = without_needless_checks(module, Program(entries={"main": Entry(steps=steps)}))
    return tirx.build(module, "llvm", PIPELINE)["put"]


def test_right_calls_are_not_checked_again():
    longer = tvm.runtime.tensor(np.zeros(9, np.float32))
    built([RIGHT, RIGHT])(longer)
    assert longer.numpy()[0] == 1


@pytest.mark.parametrize("calls", [[], [RIGHT, ((7,), "float32")], [((8,), "int32"), RIGHT]])
def test_one_wrong_call_or_an_unknown_caller_keeps_the_checks(calls):
    with pytest.raises(ValueError, match="shape"):
        built(calls)(tvm.runtime.tensor(np.zeros(9, np.float32)))


def test_a_guard_keeps_its_own_check():
    with pytest.raises(ValueError, match="it must be positive"):
        built([RIGHT], requires_positive=True)(tvm.runtime.tensor(np.zeros(8, np.float32)))
