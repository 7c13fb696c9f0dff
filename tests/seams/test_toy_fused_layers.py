"""A kernel of two layers in two stages, by one file and one row. A fault in either is caught."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from tvm import tirx

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel
from bitsweep.compiler.backends.cpu.algorithm import CpuAlgorithm
from bitsweep.compiler.backends.cpu.backend import ALGORITHMS, Cpu
from bitsweep.compiler.backends.cpu.microkernels.arithmetic import floats
from bitsweep.compiler.backends.cpu.microkernels.interface import Run
from bitsweep.compiler.backends.patterns import DENSE
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.graph import op_name
from bitsweep.compiler.ir.kernel import Choice, Conv, Kernel, Operator
from bitsweep.support.errors import BitsweepError
from helpers.graphs import Builder
from helpers.verifying import Row


@dataclass(frozen=True)
class FeedForward(Operator):
    """A dense layer of `hidden` outputs, a ReLU and another dense layer."""

    hidden: int
    layers = 2

    def names(self, kernel):
        return f"feed_forward_{self.hidden}", str(kernel.dst.pixels)


def first_layer(graph, call):
    relu = graph.value(call.args[0])
    first = KernelCall.match(graph.value(relu.args[0])) if op_name(relu) == "nn.relu" else None
    return first if first and isinstance(first.kernel.op, Conv) else None


def build(graph, call, block):
    first, second = first_layer(graph, call), DENSE.build(graph, call, block)
    kernel = Kernel(FeedForward(first.kernel.dst.channels), first.kernel.src, second.kernel.dst)
    weights = first.weights, second.weights
    return KernelCall(kernel, first.inputs, channel_axis=second.channel_axis, more_weights=weights)


class TwoStages(CpuAlgorithm):
    operator = FeedForward
    patterns = (replace(DENSE, build=build, when=first_layer, opens=lambda call: None),)

    def choices(self, kernel):
        yield 1.0, Choice(self.name)

    def constants(self, kernel, choice, data):
        first, second = (tensor[..., 0, 0].T.ravel() for tensor in data.weights)
        return {"first": first, "second": second}

    def emit(self, writer, kernel, choice):
        src, dst, width, microkernel = (
            kernel.src,
            kernel.dst,
            kernel.op.hidden,
            floats(self.machine),
        )

        def dense(source, row, weights, inputs, outputs):
            run = Run(inputs, lambda step: ([row * inputs + step], step * outputs))
            zeros = microkernel.zeros(1, outputs // microkernel.lanes)
            return microkernel.multiply(zeros, source, writer.constants[weights], [run])

        hidden = V.scratch(src.pixels * width, "float32")
        with V.tasks(src.pixels, V.WORTH_THREADS) as row:
            (sums,) = dense(writer.source, row, "first", src.channels, width)
            values = V.held(V.join([register.get() for register in sums]))
            V.store(hidden, row * width, tirx.Max(values, V.like(values, 0)))
        with V.tasks(src.pixels, V.WORTH_THREADS) as row:
            tile = dense(hidden, row, "second", width, dst.channels)
            writer.write_tile(tile, [Pixel(row, 0, 0, 0)], 0)


def checked(folder, monkeypatch, algorithm):
    monkeypatch.setattr(Cpu, "algorithms", {"feed-forward": algorithm, **ALGORITHMS})
    rng, g = np.random.default_rng(0), Builder()
    x = g("Relu", g("MatMul", g.input(["N", 3, 16]), rng.normal(0, 0.3, (16, 48))))
    x = g("Add", g("MatMul", x, rng.normal(0, 0.3, (48, 32))), rng.normal(size=32))
    row = Row(g.model(g("MatMul", x, rng.normal(0, 0.3, (32, 16)))), folder).compile()
    assert "feed_forward_48" in (folder / "compile.json").read_text()
    return row.verify()


def test_it_passes_the_check_kernel_by_kernel(tmp_path, monkeypatch):
    result = checked(tmp_path, monkeypatch, TwoStages)
    assert result["method"] == "kernels"
    assert result["confirmed_results"] == result["kernel_results"]


@pytest.mark.parametrize("layer", ["first", "second"])
def test_one_weight_of_either_layer_that_is_slightly_off_fails(tmp_path, monkeypatch, layer):
    class Faulty(TwoStages):
        def constants(self, *arguments):
            constants = super().constants(*arguments)
            constants[layer][5] += 0.01
            return constants

    with pytest.raises(BitsweepError, match=r"its kernel feed_forward.* MatMul .*Relu .*MatMul"):
        checked(tmp_path, monkeypatch, Faulty)
