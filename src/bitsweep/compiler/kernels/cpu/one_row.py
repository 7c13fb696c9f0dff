"""One row of floats times packed integer weights, which are widened in registers and never stored.

With weights w = scale * (offset + step * code) in each group, the sum of x * w is scale times
step * sum(x * code) + offset * sum(x). So the inner loop multiplies only the codes.
"""

from __future__ import annotations

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx.script import builder as T

from bitsweep.compiler.kernels.cpu import direct
from bitsweep.compiler.kernels.cpu.addressing import Pixel
from bitsweep.compiler.kernels.cpu.frame import Frame
from bitsweep.compiler.kernels.cpu.isa import InstructionSet
from bitsweep.compiler.kernels.cpu.narrow import codes_in
from bitsweep.compiler.kernels.cpu.vectors import (
    Index,
    Register,
    cast,
    held,
    load,
    prefetch,
    splat,
    store,
    tasks,
)
from bitsweep.compiler.kernels.layout import block_size
from bitsweep.compiler.kernels.packing import BUNDLE
from bitsweep.compiler.kernels.spec import Choice, Conv, Kernel, Window

constants = direct.constants
_CHAINS = 2
_CACHE_LINE = 64
_BYTES_AHEAD = 2048


def takes(kernel: Kernel) -> bool:
    op = kernel.op
    if not isinstance(op, Conv) or kernel.is_integer or op.rounding or not op.storage:
        return False
    is_dense = op.window == Window() and op.groups == 1 and kernel.src.is_plain
    return (
        is_dense
        and op.storage.format == "integer"
        and kernel.src.channels % (op.storage.group or 1) == 0
    )


def emit(frame: Frame, kernel: Kernel, choice: Choice, isa: InstructionSet) -> None:
    storage, inputs, lanes = kernel.conv.stored, kernel.src.channels, block_size()
    span, columns, panels = (
        storage.group or inputs,
        choice.blocks,
        kernel.dst.blocks // choice.blocks,
    )
    groups, bundles, weights = inputs // span, span // BUNDLE, frame.constants["weights"]
    input_sums = T.alloc_buffer((groups,), "float32")
    with T.serial(groups) as group:
        partial = Register(splat(0, "float32", BUNDLE))
        with T.serial(bundles) as bundle:
            partial.set(partial.get() + load(frame.source, group * span + bundle * BUNDLE, BUNDLE))
        parts = [tirx.Shuffle([partial.get()], [lane]) for lane in range(BUNDLE)]
        store(input_sums, group, sum(parts[1:], parts[0]), 1)

    def code_sums(group: Index, panel: Index) -> list[Expr]:
        chains = [[Register(splat(0, "float32")) for _ in range(_CHAINS)] for _ in range(columns)]
        with T.serial(frame.hidden(bundles)) as bundle:
            size = columns * storage.bits * lanes
            start = T.Bind(((panel * groups + group) * bundles + bundle) * size)
            for line in range(0, size, _CACHE_LINE):
                prefetch(weights, start + line + _BYTES_AHEAD)
            for column, own in enumerate(chains):
                codes = codes_in(
                    weights, start + column * storage.bits * lanes, storage.bits, lanes, "int32"
                )
                for row, code in enumerate(codes):
                    x = tirx.Broadcast(frame.source[group * span + bundle * BUNDLE + row], lanes)
                    own[row % _CHAINS].set(own[row % _CHAINS].get() + x * cast("float32", code))
        return [sum((chain.get() for chain in own[1:]), own[0].get()) for own in chains]

    with tasks(panels, kernel.weight_count // lanes) as panel:
        totals = [Register(splat(0, "float32")) for _ in range(columns)]
        with T.serial(groups) as group:
            for column, sums in enumerate(code_sums(group, panel)):
                entry = ((panel * groups + group) * columns + column) * lanes
                tables = {
                    name: held(cast("float32", load(frame.constants[name], entry)))
                    for name in ("offsets", "scales")
                    if name in frame.constants
                }
                offset = tables.get("offsets", splat(storage.offset or 0, "float32"))
                value = sums * splat(storage.step, "float32") + offset * tirx.Broadcast(
                    input_sums[group], lanes
                )
                totals[column].set(
                    totals[column].get() + value * tables.get("scales", splat(1, "float32"))
                )
        frame.write_tile([totals], [Pixel(0, 0, 0, 0)], panel * columns)
