"""Softmax and layer normalization, over the channels of each pixel."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from tvm import tirx
from tvm.ir import Call, Expr
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import patterns
from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import load_block, nth_pixel, share
from bitsweep.compiler.backends.cpu.activations import LOG2_E, ActivationFunctions
from bitsweep.compiler.backends.cpu.isa.multiply_add import InstructionSet
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.backends.interface import Algorithm, Ranked
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.constants import evaluate
from bitsweep.compiler.ir.epilogue import Step
from bitsweep.compiler.ir.graph import Graph, op_name
from bitsweep.compiler.ir.kernel import Choice, Kernel, Operator
from bitsweep.compiler.ir.layout import Layout

_Blocks = Callable[[V.Index], Expr]
"""One pixel's value in each channel block."""


@dataclass(frozen=True)
class Normalize(Operator):
    function: Literal["softmax", "layer_norm"]
    epsilon: float = 0.0

    def names(self, kernel: Kernel) -> tuple[str, str]:
        return f"{self.function}_{kernel.dst.channels}", str(kernel.dst.pixels)


@dataclass(frozen=True)
class _Channels:
    layout: Layout

    def reduce(self, values: _Blocks, combine: Callable[..., Expr], neutral: float) -> Expr:
        """Every lane of the result holds the reduction over all channels."""
        size = self.layout.block
        whole, tail = divmod(self.layout.channels, size)
        total = V.Register(filler := V.splat(neutral, "float32", size))
        with T.serial(whole) as block:
            total.set(combine(total.get(), values(block)))
        if tail:
            lanes = [lane if lane < tail else size + lane for lane in range(size)]
            total.set(combine(total.get(), tirx.Shuffle([V.held(values(whole)), filler], lanes)))
        return V.across_lanes(total, combine)

    def mean(self, values: _Blocks) -> Expr:
        total = self.reduce(values, operator.add, 0)
        return V.held(total / V.splat(self.layout.channels, "float32", self.layout.block))


def _layer_norm(channels: _Channels, read: _Blocks, epsilon: float) -> _Blocks:
    mean = channels.mean(read)

    def square(block: V.Index) -> Expr:
        centred = V.held(read(block) - mean)
        return centred * centred

    gain = V.held(V.like(mean, 1) / tirx.sqrt(channels.mean(square) + V.like(mean, epsilon)))
    return lambda block: (read(block) - mean) * gain


def _softmax(channels: _Channels, read: _Blocks) -> _Blocks:
    largest, lanes = channels.reduce(read, tirx.Max, -np.inf), channels.layout.block
    powers = T.alloc_buffer((channels.layout.blocks * lanes,), "float32")
    with T.serial(channels.layout.blocks) as block:
        # The cap keeps the unused lanes of the last block finite.
        below = V.held(read(block) - largest)
        below = tirx.Select(V.like(below, 0) < below, V.like(below, 0), below)
        V.store(
            powers, block * lanes, ActivationFunctions(lanes).exp2(below * V.like(below, LOG2_E))
        )
    total = channels.reduce(lambda block: V.load(powers, block * lanes, lanes), operator.add, 0)
    gain = V.held(V.like(total, 1) / total)
    return lambda block: V.load(powers, block * lanes, lanes) * gain


def _emit(writer: Writer, kernel: Kernel[Normalize], choice: Choice, isa: InstructionSet) -> None:
    src, op, channels = kernel.src, kernel.op, _Channels(kernel.src)
    with V.tasks(choice.chunks, src.count) as chunk:
        own = share(src.pixels, chunk, choice.chunks) if writer.rows is None else (0, writer.rows)
        with T.serial(*own) as index:
            pixel = nth_pixel(index, src.batch, src.height, src.width)

            def read(block: V.Index) -> Expr:
                return load_block(writer.source, src, block, pixel)

            if op.function == "softmax":
                result = _softmax(channels, read)
            else:
                result = _layer_norm(channels, read, op.epsilon)
            with T.serial(src.blocks) as block:
                writer.writer(block)(result(block), pixel)
        with T.serial(src.blocks) as block:
            writer.fill_halo(block, chunk, choice.chunks)


def _choices(kernel: Kernel, _isa: InstructionSet, threads: int) -> Iterator[Ranked]:
    if isinstance(kernel.op, Normalize):
        yield 1, Choice("normalize", chunks=min(threads, kernel.dst.pixels))


def _axes(call: Call) -> list[int]:
    return patterns.axes_of(
        call.attrs.axis if op_name(call) == "nn.softmax" else call.attrs.axes, call.ty.ndim
    )


def _build(graph: Graph, call: Call, block: int) -> KernelCall:
    is_last = _axes(call) == [call.ty.ndim - 1]
    layout, axis = patterns.as_rows(call, block) if is_last else (patterns.as_image(call, block), 1)
    op, steps = Normalize("softmax"), []
    if op_name(call) == "nn.layer_norm":
        op = Normalize("layer_norm", float(call.attrs.epsilon))
        gain, shift = (evaluate(graph, weights) for weights in call.args[1:])
        steps = [Step.of("affine", gain, shift)]
    return KernelCall(Kernel(op, layout, layout), (call.args[0],), None, tuple(steps), axis)


def _refusal(graph: Graph, call: Call) -> str | None:
    if _axes(call) not in ([call.ty.ndim - 1], [1] * (call.ty.ndim == 4)):
        return "it runs over neither the last axis nor an image's channels"
    return patterns.computed_weights(graph, call)


ALGORITHM = Algorithm(
    _choices, _emit, (patterns.Pattern(("nn.softmax", "nn.layer_norm"), _build, _refusal),)
)
