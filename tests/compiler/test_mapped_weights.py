"""A library's large constants are read where the loader mapped them."""

import numpy as np
import tvm

from bitsweep.compiler.ir.markers import DEBUG_COPY, WEIGHT_FUNCTION
from bitsweep.runtimes.tvm_library import TvmLibrary
from helpers.compiling import THREADS
from helpers.graphs import Builder, reference
from helpers.verifying import Row


def test_equal_weights_are_stored_once_and_lie_inside_the_file(tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    weights, x = rng.normal(0, 0.05, (512, 512)), rng.standard_normal((1, 512), np.float32)
    model = g.model(g("MatMul", g("Relu", g("MatMul", g.input(x.shape), weights)), weights))
    path = Row(model, tmp_path).compile().library
    library = TvmLibrary(path, THREADS, 1)
    np.testing.assert_allclose(library.run([x])[0], reference(model, x)[0], atol=1e-4)
    assert 4 * weights.size < path.stat().st_size < 5 * weights.size

    seen = []

    def watch(_function, name, is_before, result, *_):
        if name == WEIGHT_FUNCTION and not is_before:
            seen.append(result.data_ptr())
        return 0

    library.machine.set_instrument(watch)
    library.machine[DEBUG_COPY](tvm.runtime.tensor(x))
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(path) in line]
    assert len(seen) == 4
    assert all(any(int(low, 16) <= at < int(high, 16) for low, high in spans) for at in seen)
