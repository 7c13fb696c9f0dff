"""Depthwise convolution of bytes by dot products, which take four taps of a kernel row at once.

A quad is four neighbouring pixels, transposed so that each lane holds one channel's four bytes.
Quads start at even columns. An output that starts at an odd one uses the same quads as its
neighbour, with weights that are shifted by a byte.
"""

from collections import defaultdict

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.cpu.instruction_sets import InstructionSet
from bitsweep.compiler.backends.cpu.microkernels.vector import VectorMicrokernel
from bitsweep.compiler.ir.kernel import Conv, Kernel

_QUAD = 4
_MOST_QUADS = 4
"""Under one kernel row. Their weights are in registers, plain and shifted."""


def suits(kernel: Kernel[Conv], isa: InstructionSet) -> bool:
    weights, quads = kernel.op.weights, _quads(_span(kernel) + 1)
    has_bytes = weights.dtype == "int8" and not weights.storage
    saves = quads <= _MOST_QUADS and quads < kernel.window.size[1]
    return bool(isa.byte_dot) and isa.lanes == kernel.block == 16 and has_bytes and saves


def _span(kernel: Kernel) -> int:
    return (kernel.window.size[1] - 1) * kernel.window.dilation[1] + 1


def _quads(columns: int) -> int:
    return -(-columns // _QUAD)


def ordered(kernel: Kernel, weights: np.ndarray) -> np.ndarray:
    """As [block][kernel row][quad][lane][column], with zeros where there is no tap."""
    height, span, blocks = kernel.window.size[0], _span(kernel), kernel.dst.blocks
    rows = np.zeros((blocks * kernel.block, height, _quads(span) * _QUAD), np.int8)
    rows[: len(weights), :, : span : kernel.window.dilation[1]] = weights[:, 0]
    return rows.reshape(blocks, kernel.block, -1, _QUAD).swapaxes(1, 2).ravel()


def accumulate(
    kernel: Kernel,
    ukernel: VectorMicrokernel,
    sums: list[V.Register],
    inputs: V.Part,
    weights: Buffer,
    block: V.Index,
) -> None:
    """Adds the products of a run of outputs. `inputs` start under its first tap."""
    window, lanes, span = kernel.window, kernel.block, _span(kernel)
    uses = defaultdict(list)
    for pixel, total in enumerate(sums):
        pair, shift = divmod(pixel * window.stride[1], 2)
        for quad in range(_quads(shift + span)):
            uses[2 * pair + _QUAD * quad].append((total, shift, quad))
    columns = (len(sums) - 1) * window.stride[1] + span
    with T.serial(window.size[0]) as ky:
        first = (block * window.size[0] + ky) * _quads(span)
        plain = [
            V.held(ukernel.weight(weights, (first + quad) * _QUAD * lanes))
            for quad in range(_quads(span))
        ]
        held = plain, _shifted(plain) if window.stride[1] % 2 else []
        row = ky * window.dilation[0] * kernel.src.pitch
        for column in sorted(uses):
            value = V.held(_load_quad(inputs, (row + column) * lanes, lanes, columns - column))
            for total, shift, quad in uses[column]:
                ukernel.add_product(total, value, held[shift][quad])


def _shifted(quads: list[Expr]) -> list[Expr]:
    """The same row of weights, one column to the right. It may need one more quad."""
    size = V.lanes_of(quads[0])
    words = [tirx.reinterpret(f"uint32x{size // _QUAD}", quad) for quad in quads]
    zero = V.like(words[0], 0)
    return [
        V.held(
            tirx.reinterpret(f"int8x{size}", word << V.like(zero, 8) | before >> V.like(zero, 24))
        )
        for before, word in zip([zero, *words], [*words, zero], strict=True)
    ]


def _load_quad(inputs: V.Part, at: V.Index, lanes: int, pixels_left: int) -> Expr:
    """Past the run's last pixel, where the tensor may end and the weights are zero, it repeats."""
    loaded = [V.load(inputs, at, _QUAD * lanes)]
    if pixels_left < _QUAD:
        pixels = (min(pixel, pixels_left - 1) for pixel in range(_QUAD))
        loaded = [V.load(inputs, at + pixel * lanes, lanes) for pixel in pixels]
    return tirx.Shuffle(loaded, [pixel * lanes + lane for lane, pixel in np.ndindex(lanes, _QUAD)])
