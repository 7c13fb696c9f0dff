"""A kernel for an operator that has none, added by one file and one row."""

from dataclasses import dataclass

import numpy as np

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, load_block
from bitsweep.compiler.backends.cpu.algorithm import CpuAlgorithm, RowChunks
from bitsweep.compiler.backends.cpu.backend import ALGORITHMS
from bitsweep.compiler.backends.patterns import Pattern, as_image
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.kernel import Kernel, Operator
from helpers.compiling import Compiled
from helpers.graphs import Builder, reference

RNG = np.random.default_rng(0)


@dataclass(frozen=True)
class RunningSum(Operator):
    """Sums each row of an image from its left end."""

    def names(self, kernel):
        return f"cumsum_{kernel.dst.channels}", str(kernel.dst.pixels)


def build(graph, call, block):
    layout = as_image(call, block)
    return KernelCall(Kernel(RunningSum(), layout, layout), (call.args[0],))


def refusal(graph, call):
    return None if call.attrs.axis == 3 else "it sums no rows"


class Scan(CpuAlgorithm):
    operator = RunningSum
    choice_type = RowChunks
    patterns = (Pattern(("cumsum",), build, refusal),)

    def choices(self, kernel):
        yield 2.0, RowChunks(self.name, chunks=1)
        yield 1.0, RowChunks(self.name, chunks=2)

    def emit(self, writer, kernel, choice):
        with writer.row_tasks(choice.chunks, kernel.dst.count) as task, task.rows() as (image, y):
            write, total = writer.writer(task.block), V.splat(0, "float32", kernel.block)
            for pixel in (Pixel(image, y, x) for x in range(kernel.src.width)):
                total = V.held(total + load_block(writer.source, kernel.src, task.block, pixel))
                write(total, pixel)


def network(axis):
    g = Builder()
    x = g("Conv", g.input([1, 20, 6, 7]), RNG.normal(size=(24, 20, 1, 1)))
    x = g("Relu", g("CumSum", x, g.constant(axis, "int64")))
    return g.model(g("Conv", x, RNG.normal(size=(8, 24, 3, 3)), pads=[1] * 4))


def compiled(model):
    result, x = Compiled(model, passes="O2"), RNG.normal(size=(1, 20, 6, 7)).astype(np.float32)
    np.testing.assert_allclose(result(x), reference(model, x)[0], atol=1e-3)
    return result


def test_it_gets_the_layouts_the_fusion_and_its_cheapest_choice(monkeypatch):
    before = compiled(network(3))
    monkeypatch.setitem(ALGORITHMS, "scan", Scan)
    after = compiled(network(3))
    (own,) = [each for each in after.operators if "scan" in each.implementation]
    assert "clamp" in own.operator and "2 chunks" in own.implementation
    assert (before.count("layout change"), after.count("layout change")) == (4, 2)


def test_what_it_refuses_gets_tvms_lowering_and_its_reason(monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "scan", Scan)
    assert "it sums no rows" in [each.reason for each in compiled(network(2)).operators]
