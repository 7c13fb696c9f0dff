"""A kernel for an operator that has none, added by one file and one row."""

from dataclasses import dataclass

import numpy as np

from bitsweep.compiler.backends.addressing import Pixel, load_block
from bitsweep.compiler.backends.cpu.backend import ALGORITHMS
from bitsweep.compiler.backends.interface import Algorithm
from bitsweep.compiler.backends.patterns import Pattern, as_image
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.graph import sizes_of
from bitsweep.compiler.ir.kernel import Choice, Kernel, Operator
from helpers.compiling import Compiled
from helpers.graphs import Builder, reference

RNG = np.random.default_rng(0)


@dataclass(frozen=True)
class Mirror(Operator):
    """Flips an image from left to right."""

    def names(self, kernel):
        return f"mirror_{kernel.dst.channels}", str(kernel.dst.pixels)


def build(graph, call, block):
    layout = as_image(call, block)
    return KernelCall(Kernel(Mirror(), layout, layout), (call.args[0],))


def refusal(graph, call):
    steps = [[int(each) for each in graph.value(call.args[i]).fields] for i in (1, 4)]
    is_whole = sizes_of(call) == sizes_of(call.args[0])
    return None if steps == [[3], [-1]] and is_whole else "it is no mirror"


def choices(kernel, isa, threads):
    if isinstance(kernel.op, Mirror):
        yield 2.0, Choice("mirror", chunks=1)
        yield 1.0, Choice("mirror", chunks=2)


def emit(writer, kernel, choice, isa):
    with writer.row_tasks(choice, kernel.dst.count) as task, task.rows() as (image, y):

        def read(x):
            pixel = Pixel(image, y, kernel.src.width - 1 - x)
            return load_block(writer.source, kernel.src, task.block, pixel)

        writer.write_row(task, image, y, read)


MIRROR = Algorithm(choices, emit, (Pattern(("strided_slice",), build, refusal),))


def network(axis):
    g = Builder()
    x = g("Conv", g.input([1, 20, 6, 7]), RNG.normal(size=(24, 20, 1, 1)))
    bounds = (g.constant([each], "int64") for each in (-1, -100, axis, -1))
    x = g("Relu", g("Slice", x, *bounds))
    return g.model(g("Conv", x, RNG.normal(size=(8, 24, 3, 3)), pads=[1] * 4))


def compiled(model):
    result, x = Compiled(model, passes="O2"), RNG.normal(size=(1, 20, 6, 7)).astype(np.float32)
    np.testing.assert_allclose(result(x), reference(model, x)[0], atol=1e-3)
    return result


def test_it_gets_the_layouts_the_fusion_and_its_cheapest_choice(monkeypatch):
    before = compiled(network(3))
    monkeypatch.setitem(ALGORITHMS, "mirror", MIRROR)
    after = compiled(network(3))
    (own,) = [each for each in after.operators if "mirror" in each.implementation]
    assert "clamp" in own.operator and "2 chunks" in own.implementation
    assert (before.count("layout change"), after.count("layout change")) == (4, 2)


def test_what_it_refuses_gets_tvms_lowering_and_its_reason(monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "mirror", MIRROR)
    assert "it is no mirror" in [each.reason for each in compiled(network(2)).operators]
