"""A microkernel whose tile is two-dimensional, as a matrix unit's is, by one file and one row."""

from itertools import chain

import numpy as np
import pytest
from tvm import tirx
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.cpu.microkernels import table
from bitsweep.compiler.backends.cpu.microkernels.interface import Microkernel
from helpers.compiling import Compiled, pass_list
from helpers.graphs import Builder, exact_convolution

ROWS, COLUMNS, DEPTH = 4, 16, 4


class MatrixUnit(Microkernel):
    """Its sums lie in memory of its own. It reads a run as a matrix: a start and two strides."""

    gathers_rows = False

    def tile_rows(self, vectors, registers):
        return [ROWS, 2 * ROWS] if vectors <= 2 else []

    def step_time(self, rows, vectors):
        return rows * vectors / ROWS + 1

    def multiply(self, starts, x, w, runs):
        rows, width = len(starts), len(starts[0]) * COLUMNS
        sums = T.alloc_buffer((rows * width,), "int32")
        places = [range(row * width, (row + 1) * width, COLUMNS) for row in range(rows)]
        for at, start in zip(chain(*places), chain(*starts), strict=True):
            V.store(sums, at, start)
        for run in runs:
            ((first, second, *_), weights), (_, next_weights) = run.offsets(0), run.offsets(1)
            with T.grid(rows, width, run.steps, DEPTH) as (row, column, step, byte):
                left = x[first + row * (second - first) + step * DEPTH + byte]
                right = w[weights + step * (next_weights - weights) + column * DEPTH + byte]
                product = tirx.Cast("int32", left) * tirx.Cast("int32", right)
                V.store(sums, row * width + column, sums[row * width + column] + product)
        return [[V.Register(V.load(sums, at, COLUMNS)) for at in row] for row in places]


def suits(kernel, isa):
    return kernel.op.weights.dtype == "int8" and kernel.dst.width >= ROWS


@pytest.fixture(autouse=True)
def with_its_row(monkeypatch):
    unit = MatrixUnit("int8 tiles", COLUMNS, DEPTH, kind="int8")
    row = table.MicrokernelRow(suits, lambda isa: unit)
    monkeypatch.setattr(table, "MICROKERNELS", [row, *table.MICROKERNELS])


def exactly_compiled(width, stride, choose=None):
    rng, g = np.random.default_rng(0), Builder()
    x = rng.integers(0, 256, (1, 20, 5, width)).astype(np.float32)
    weights = rng.integers(-128, 128, (32, 20, 3, 3))
    window = {"pads": [1] * 4, "strides": [stride] * 2}
    source = g.round_trip(g.input(x.shape), 1.0, 3)
    model = g.model(
        g("Conv", source, g.dequantize(g.constant(weights, "int8"), 1.0, 0, "int8"), **window)
    )
    compiled = Compiled(model, passes=(*pass_list("O2"), "use_tuned_kernels"), choose=choose)
    expected = exact_convolution(np.minimum(x, 252), weights, **window)
    np.testing.assert_array_equal(compiled(x), expected)
    return compiled


@pytest.mark.parametrize(("width", "stride", "rank"), [(9, 1, 0), (18, 2, -1)])
def test_a_convolution_takes_its_tiles_and_is_exact(width, stride, rank):
    def choose(choices):
        direct = [choice for choice in choices if choice.algorithm == "direct"]
        assert {choice.tile for choice in direct} == {(4, 1), (4, 2), (8, 1), (8, 2)}
        assert not any(choice.wraps for choice in direct)
        return direct[rank]

    assert exactly_compiled(width, stride, choose).count("int8 tiles") == 1


def test_a_layer_that_is_smaller_than_its_tile_keeps_the_vectors():
    compiled = exactly_compiled(ROWS - 1, 1)
    assert compiled.is_all_integer and not compiled.count("int8 tiles")
