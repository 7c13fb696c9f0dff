"""Packing and unpacking, against NumPy."""

import numpy as np
import pytest
import tvm
from tvm import tirx

from bitsweep.compiler.ir.layout import Layout
from bitsweep.runtimes.tvm_library import TvmLibrary
from helpers.compiling import THREADS, context_of
from helpers.graphs import Builder
from helpers.verifying import Row


def run(function, source, shape, dtype):
    out = tvm.runtime.tensor(np.full(shape, 77, dtype))
    built = tirx.build(function.with_attr("global_symbol", "copy"), context_of().target)
    built["copy"](tvm.runtime.tensor(source), out)
    return out.numpy()


@pytest.mark.parametrize("seed", range(12))
def test_any_size_there_and_back(seed):
    rng, backend = np.random.default_rng(seed), context_of().backend
    space = [(1, 1), (3, 2), (5, 7), (2, 8), (3, 21), (1, 9)][seed % 6]
    shape, dtype = (2, int(rng.integers(5, 50)), *space), ["float32", "int8"][seed // 6]
    halo = tuple(rng.integers(0, 3, 4).tolist()) if rng.integers(2) else (0, 0, 0, 0)
    layout = Layout(*shape, dtype.replace("int", "uint"), halo=halo)
    plain = rng.integers(-128, 128, shape).astype(dtype)
    blocked = run(backend.pack(shape, dtype, layout, None), plain, layout.count, layout.dtype)
    planes = np.moveaxis(blocked.reshape(2, -1, layout.rows, layout.pitch, layout.block), -1, 2)
    raised = plain.astype(np.int32) + 128 * (dtype == "int8")
    np.testing.assert_array_equal(
        planes.reshape(2, -1, layout.rows, layout.pitch)[:, : shape[1]],
        np.pad(raised, ((0, 0), (0, 0), halo[0::2], halo[1::2])),
    )
    back = run(backend.unpack(shape, dtype, layout), blocked, shape, dtype)
    np.testing.assert_array_equal(back, plain)


def test_a_large_result_outlives_the_next_run_and_its_library(tmp_path):
    g, x = Builder(), np.random.default_rng(0).standard_normal((1, 2, 300, 300), np.float32)
    source = g.input(x.shape)
    row = Row(g.model(g("Relu", source), g("Flatten", source)), tmp_path).compile()
    library = TvmLibrary(row.library, THREADS, 1)
    first = library.run([x])
    library.run([-x])
    del library
    np.testing.assert_array_equal(first[0], np.maximum(x, 0))
    np.testing.assert_array_equal(first[1], x.reshape(1, -1))
