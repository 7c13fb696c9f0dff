"""GEMV: one row of floats times packed integer weights, which are dequantized in registers.

With weights w = scale * (offset + step * code) in each group, the sum of x * w is scale times
step * sum(x * code) + offset * sum(x). So the inner loop multiplies only the codes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel
from bitsweep.compiler.backends.algorithm import Constants, KernelData, Ranked
from bitsweep.compiler.backends.cpu.algorithm import CpuAlgorithm
from bitsweep.compiler.backends.cpu.dequantize import codes_in
from bitsweep.compiler.backends.cpu.microkernels.arithmetic import floats
from bitsweep.compiler.backends.cpu.microkernels.vector import VectorMicrokernel
from bitsweep.compiler.backends.cpu.tiles import Tiles
from bitsweep.compiler.backends.cpu.weight_panels import panel_weights
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.ir.kernel import Choice, Conv, Kernel, Window
from bitsweep.compiler.ir.packing import BUNDLE

NAME = "GEMV"
_CHAINS = 2
_CACHE_LINE = 64
_BYTES_AHEAD = 2048


@dataclass(frozen=True)
class GemvChoice(Choice):
    """A task computes so many channel `blocks`."""

    blocks: int = 1

    def details(self) -> list[str]:
        return Tiles(self.algorithm, blocks=self.blocks).details()


class Gemv(CpuAlgorithm[Conv, GemvChoice]):
    operator = Conv
    choice_type = GemvChoice
    is_exclusive = True

    def multiplier(self, kernel: Kernel[Conv]) -> VectorMicrokernel:
        return floats(self.machine)

    def choices(self, kernel: Kernel[Conv]) -> Iterator[Ranked[GemvChoice]]:
        op, src, dst = kernel.op, kernel.src, kernel.dst
        if kernel.is_integer or op.source.rounding or not op.weights.storage:
            return
        if op.source.rounds_blocks:
            return
        is_dense = op.window == Window() and op.groups == 1 and src.is_plain
        is_packed = (
            op.weights.storage.format == "integer"
            and src.channels % (op.weights.storage.group or 1) == 0
        )
        if is_dense and is_packed and dst.pixels == 1 and not dst.has_halo:
            yield from ((1, GemvChoice(self.name, n)) for n in (4, 3, 2, 1) if dst.blocks % n == 0)

    def constants(self, kernel: Kernel[Conv], choice: GemvChoice, data: KernelData) -> Constants:
        return panel_weights(kernel, choice.blocks, self.multiplier(kernel), data)

    def emit(self, writer: Writer, kernel: Kernel[Conv], choice: GemvChoice) -> None:
        storage, inputs, lanes = kernel.conv.weights.stored, kernel.src.channels, kernel.block
        span = storage.group or inputs
        columns = choice.blocks
        panels = kernel.dst.blocks // choice.blocks
        groups, bundles, weights = inputs // span, span // BUNDLE, writer.constants["weights"]
        input_sums = T.alloc_buffer((groups,), "float32")
        with T.serial(groups) as group:
            partial = V.Register(V.splat(0, "float32", BUNDLE))
            with T.serial(bundles) as bundle:
                partial.set(
                    partial.get() + V.load(writer.source, group * span + bundle * BUNDLE, BUNDLE)
                )
            parts = [tirx.Shuffle([partial.get()], [lane]) for lane in range(BUNDLE)]
            V.store(input_sums, group, sum(parts[1:], parts[0]))

        def code_sums(group: V.Index, panel: V.Index) -> list[Expr]:
            zero = V.splat(0, "float32", lanes)
            chains = [[V.Register(zero) for _ in range(_CHAINS)] for _ in range(columns)]
            with T.serial(writer.hidden(bundles)) as bundle:
                size = columns * storage.bits * lanes
                start = T.Bind(((panel * groups + group) * bundles + bundle) * size)
                for line in range(0, size, _CACHE_LINE):
                    V.prefetch(weights, start + line + _BYTES_AHEAD)
                for column, partials in enumerate(chains):
                    codes = codes_in(
                        weights, start + column * storage.bits * lanes, storage.bits, lanes, "int32"
                    )
                    for row, code in enumerate(codes):
                        x = tirx.Broadcast(
                            writer.source[group * span + bundle * BUNDLE + row], lanes
                        )
                        chain = partials[row % _CHAINS]
                        chain.set(chain.get() + x * V.cast("float32", code))
            return [
                sum((chain.get() for chain in partials[1:]), partials[0].get())
                for partials in chains
            ]

        with V.tasks(panels, kernel.weight_count // lanes) as panel:
            totals = [V.Register(V.splat(0, "float32", lanes)) for _ in range(columns)]
            with T.serial(groups) as group:
                for column, sums in enumerate(code_sums(group, panel)):
                    entry = ((panel * groups + group) * columns + column) * lanes
                    tables = {
                        name: V.held(
                            V.cast("float32", V.load(writer.constants[name], entry, lanes))
                        )
                        for name in ("offsets", "scales")
                        if name in writer.constants
                    }
                    offset = tables.get("offsets", V.splat(storage.offset or 0, "float32", lanes))
                    step = V.splat(storage.step, "float32", lanes)
                    value = sums * step + offset * tirx.Broadcast(input_sums[group], lanes)
                    scale = tables.get("scales", V.splat(1, "float32", lanes))
                    totals[column].set(totals[column].get() + value * scale)
            writer.write_tile([totals], [Pixel(0, 0, 0, 0)], panel * columns)
