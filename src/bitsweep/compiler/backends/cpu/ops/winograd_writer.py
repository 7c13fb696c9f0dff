"""The loops of a Winograd kernel: transform the inputs, multiply, transform the outputs."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, nth_pixel, offset
from bitsweep.compiler.backends.cpu.dequantize import RoundedSource, unpacked
from bitsweep.compiler.backends.cpu.microkernels.interface import Offsets, Run
from bitsweep.compiler.backends.cpu.microkernels.vector import VectorMicrokernel
from bitsweep.compiler.backends.cpu.ops.winograd_transforms import TRANSFORMS, both_axes
from bitsweep.compiler.backends.cpu.tiles import Tiles
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.ir.kernel import Kernel
from bitsweep.compiler.ir.operands import LARGEST_SMALL
from bitsweep.compiler.ir.packing import Packing

_LATE_WEIGHT_BYTES_PER_LANE = 10 * 1024
RAISED_BY = 2 * LARGEST_SMALL[0]
"""Makes transformed bytes unsigned, as their multiplication wants them."""


@dataclass(frozen=True)
class WinogradChoice(Tiles):
    """A tile's `pixels` are patches of `patch` x `patch` outputs, and the output channels are cut
    into `parts` for the threads. Weights are stored transformed, unless `late_weights`. Late ones
    may be transformed `in_registers`, again for each tile.
    """

    patch: int = 0
    parts: int = 1
    late_weights: bool = False
    in_registers: bool = False

    @property
    def title(self) -> str:
        return f"Winograd F({self.patch},3)"

    @property
    def family(self) -> Hashable:
        return self.algorithm, self.patch, self.late_weights, self.in_registers

    def details(self) -> list[str]:
        options = {
            f"{self.parts} parts": self.parts > 1,
            "weights transformed on the fly": self.late_weights,
            "in registers": self.in_registers,
        }
        return super().details() + [words for words, applies in options.items() if applies]


def patch_count(kernel: Kernel, m: int) -> int:
    return kernel.dst.batch * -(-kernel.dst.height // m) * -(-kernel.dst.width // m)


def late_blocks(kernel: Kernel, choice: WinogradChoice, ukernel: VectorMicrokernel) -> int:
    """How many input blocks of weights are transformed at a time, so that they stay cached."""
    block_bytes = (
        (choice.patch + 2) ** 2 * kernel.block * choice.blocks * kernel.block * 4 // ukernel.depth
    )
    limit = max(_LATE_WEIGHT_BYTES_PER_LANE * ukernel.lanes // block_bytes, 1)
    return max(n for n in range(1, limit + 1) if kernel.src.blocks % n == 0)


def late_packing(
    kernel: Kernel, choice: WinogradChoice, ukernel: VectorMicrokernel
) -> Packing | None:
    if not kernel.conv.weights.storage:
        return None
    steps = kernel.src.blocks * kernel.block // ukernel.depth
    vectors = choice.blocks * kernel.block // ukernel.lanes
    lanes = ukernel.lanes * ukernel.depth
    return Packing(
        kernel.conv.weights.storage,
        steps,
        9 * vectors,
        lanes,
        ukernel.depth,
        kernel.block,
        repeats=9,
    )


@dataclass
class WinogradWriter:
    """A task transforms its patches once, then takes each panel of its output channels in turn."""

    writer: Writer
    kernel: Kernel
    choice: WinogradChoice
    ukernel: VectorMicrokernel
    in_bytes: bool

    def __post_init__(self) -> None:
        choice, self.block = self.choice, self.kernel.block
        self.transform = TRANSFORMS[choice.patch]
        self.side = choice.patch + 2
        self.width = choice.blocks * self.block
        self.total = patch_count(self.kernel, choice.patch)
        self.patches = -(-self.total // choice.chunks)
        self.tiles = -(-self.patches // choice.pixels)
        self.slots = self.tiles * choice.pixels
        self.operand = "int8" if self.in_bytes else "int16" if self.kernel.is_integer else "float32"
        self.input_type = "uint8" if self.in_bytes else self.operand
        # A spare cache line per point keeps the points of a patch in different cache sets.
        self.input_pitch = (
            self.kernel.src.blocks * self.slots + max(self.ukernel.depth, 2)
        ) * self.block
        self.sum_pitch = self.slots * self.width + self.block

    def emit(self) -> None:
        choice, points = self.choice, self.side**2
        panels = self.kernel.dst.blocks // choice.blocks // choice.parts
        work = self.kernel.multiply_adds // self.ukernel.lanes
        with V.tasks(choice.chunks * choice.parts, work) as task:
            chunk, part = T.Bind(task // choice.parts), T.Bind(task % choice.parts)
            inputs = T.alloc_buffer((points * self.input_pitch,), self.input_type)
            sums = T.alloc_buffer((points * self.sum_pitch,), self.ukernel.accumulator)
            self.transform_inputs(inputs, chunk)
            with T.serial(part * panels, (part + 1) * panels) as panel:
                if choice.in_registers:
                    self.multiply_in_registers(inputs, sums, panel)
                elif choice.late_weights:
                    self.multiply_late(inputs, sums, panel)
                else:
                    self.multiply_stored(inputs, sums, panel)
                with T.serial(choice.blocks) as block:
                    self.transform_outputs(sums, chunk, panel, block)
                    self.writer.fill_halo(panel * choice.blocks + block, chunk, choice.chunks)

    def origin(self, chunk: V.Index, slot: V.Index) -> Pixel:
        """The first output pixel of a patch. Slots past the end repeat the last patch."""
        dst, m = self.kernel.dst, self.choice.patch
        index = T.Bind(tirx.min(chunk * self.patches + slot, self.total - 1))
        at = nth_pixel(index, dst.batch, -(-dst.height // m), -(-dst.width // m))
        return Pixel(*(T.Bind(T.int32(0) + i) for i in (at.image, at.y * m, at.x * m)))

    def halves(self, emit_one: Callable[[V.Index, int], None]) -> None:
        """Transform one native vector at a time, which halves the register pressure on AVX2."""
        lanes = min(self.block, self.ukernel.lanes * self.ukernel.depth)
        with T.serial(self.block // lanes) as part:
            emit_one(part * lanes, lanes)

    def transform_inputs(self, inputs: Buffer, chunk: V.Index) -> None:
        src, dst, m = self.kernel.src, self.kernel.dst, self.choice.patch
        top, left = self.kernel.window.padding[:2]
        source = RoundedSource(self.writer, self.kernel)

        def along(first: V.Index, extent: int, padding: int) -> list[V.Index]:
            # An overhanging patch rereads the last row or column, for outputs that are dropped.
            positions = [first + i for i in range(self.side)]
            if extent % m:
                positions = [tirx.min(position, extent + 1) for position in positions]
            return [position - padding for position in positions]

        with T.serial(src.blocks) as block, T.serial(self.slots) as slot:
            at = self.origin(chunk, slot)
            ys, xs = along(at.y, dst.height, top), along(at.x, dst.width, left)
            rows = [T.Bind(offset(src, block, Pixel(at.image, y, 0))) for y in ys]
            columns = [x * self.block for x in xs]

            def emit_one(lane: V.Index, lanes: int) -> None:
                def read(i: int, j: int) -> Expr:
                    value = V.load(source, rows[i] + columns[j] + lane, lanes)
                    return V.cast(self.input_type, value)

                start = (block * self.slots + slot) * self.block + lane
                for i, j, value in both_axes(self.transform.inputs, self.side, read):
                    raised = value + V.like(value, RAISED_BY) if self.in_bytes else value
                    V.store(inputs, (i * self.side + j) * self.input_pitch + start, raised)

            self.halves(emit_one)

    def multiply(
        self,
        buffers: Sequence[Buffer],
        blocks: tuple[V.Index, int],
        weight_offset: Callable[[V.Index], V.Index],
        each_block: Callable[[V.Index], None],
        resume: bool,
    ) -> None:
        """sums[point] (+)= inputs[point] @ weights[point], over `blocks`: a first and a count.

        `each_block` is called with a running count of the blocks multiplied so far.
        """
        inputs, weights, sums = buffers
        ukernel, pixels, (first, count) = self.ukernel, self.choice.pixels, blocks
        steps = self.block // ukernel.depth

        def runs(point: V.Index, index: V.Index) -> Iterator[Run]:
            with T.serial(count) as block:
                each_block((point * self.tiles + index) * count + block)

                def offsets(step: V.Index) -> Offsets:
                    slot = (first + block) * self.slots + index * pixels
                    depth = step * ukernel.depth
                    x = point * self.input_pitch + slot * self.block + depth
                    w = weight_offset(point) + (block * self.block + depth) * self.width
                    return [x + p * self.block for p in range(pixels)], w

                yield Run(steps, offsets)

        with T.serial(self.side**2) as point, T.serial(self.tiles) as index:
            start = point * self.sum_pitch + index * pixels * self.width
            columns = range(0, self.width, ukernel.lanes)
            positions = [[start + p * self.width + at for at in columns] for p in range(pixels)]
            starts = ukernel.zeros(pixels, len(columns))
            if resume:
                starts = [[V.load(sums, at, ukernel.lanes) for at in row] for row in positions]
            tile = ukernel.multiply(starts, inputs, weights, runs(point, index))
            for row, registers in zip(positions, tile, strict=True):
                for at, register in zip(row, registers, strict=True):
                    V.store(sums, at, register.get())

    def prefetcher(self, start: V.Index, size: int, calls: int) -> Callable[[V.Index], None]:
        """Spread the fetching of `size` weights evenly over `calls` calls."""
        line = 64 // np.dtype(str(self.writer.constants["weights"].dtype)).itemsize
        lines = -(-size // line)

        def fetch(call: V.Index) -> None:
            first = T.Bind(start + call * -(-lines * 256 // calls) // 256 * line)
            for i in range(-(-lines // calls)):
                V.prefetch(self.writer.constants["weights"], first + i * line)

        return fetch

    def late_weights(self, panel: V.Index) -> tuple[Buffer, V.Index, int]:
        """A panel's taps, where they start, and how many elements store them."""
        if packing := late_packing(self.kernel, self.choice, self.ukernel):
            taps = unpacked(self.writer, packing, self.kernel.conv.weights.dtype, panel)
            return taps, 0, packing.stored_bytes
        size = self.kernel.src.blocks * self.block * self.width * 9
        return self.writer.constants["weights"], panel * size, size

    def multiply_stored(self, inputs: Buffer, sums: Buffer, panel: V.Index) -> None:
        blocks, points = self.kernel.src.blocks, self.side**2
        slab = blocks * self.block * self.width
        start = T.Bind(panel * points * slab)
        fetch = self.prefetcher(start + slab, points * slab, points * self.tiles * blocks)
        buffers = inputs, self.writer.constants["weights"], sums
        self.multiply(buffers, (0, blocks), lambda point: start + point * slab, fetch, False)

    def multiply_late(self, inputs: Buffer, sums: Buffer, panel: V.Index) -> None:
        ukernel, total, points = self.ukernel, self.kernel.src.blocks, self.side**2
        blocks = late_blocks(self.kernel, self.choice, ukernel)
        slab, lanes = blocks * self.block * self.width, ukernel.lanes * ukernel.depth
        pitch = slab + max(ukernel.depth, 2) * self.block
        weights = T.alloc_buffer((points * pitch,), self.operand)
        taps, first, stored = self.late_weights(panel)
        stored_slab = stored // (total // blocks)
        with T.serial(points * self.sum_pitch // self.block) as i:
            V.store(sums, i * self.block, V.splat(0, ukernel.accumulator, self.block))
        with T.serial(total // blocks) as part:
            start = T.Bind(first + part * slab * 9)
            with T.serial(slab // lanes) as vector:

                def read(i: int, j: int) -> Expr:
                    at = start + (vector * 9 + i * 3 + j) * lanes
                    return V.cast(self.operand, V.load(taps, at, lanes))

                for i, j, value in both_axes(self.transform.weights, 3, read):
                    V.store(weights, (i * self.side + j) * pitch + vector * lanes, value)
            # Packed weights are needed a whole panel at a time.
            ahead = panel * stored + part * stored_slab
            ahead += stored if self.kernel.conv.weights.storage else stored_slab
            fetch = self.prefetcher(ahead, stored_slab, points * self.tiles * blocks)
            buffers = inputs, weights, sums
            self.multiply(buffers, (part * blocks, blocks), lambda p: p * pitch, fetch, True)

    def multiply_in_registers(self, inputs: Buffer, sums: Buffer, panel: V.Index) -> None:
        """With few patches, storing a transformed weight takes longer than its multiplications.

        The panel is read once for each row of points, whose sums make up the register tile.
        """
        ukernel, pixels, side = self.ukernel, self.choice.pixels, self.side
        blocks, steps = self.kernel.src.blocks, self.block // ukernel.depth
        lanes, vectors = ukernel.lanes * ukernel.depth, self.width // ukernel.lanes
        weights, start, stored = self.late_weights(panel)
        passes = self.tiles * vectors * side
        fetch = self.prefetcher((panel + 1) * stored, stored, passes * blocks * steps)

        def row_of_weights(first: V.Index, row: int) -> list[Expr]:
            taps = [V.load(weights, first + i * lanes, lanes) for i in range(9)]
            taps = [V.held(V.cast(self.operand, tap)) for tap in taps]
            line = self.transform.weights
            return line([V.held(line(taps[column::3])[row]) for column in range(3)])

        with T.serial(self.tiles) as index, T.serial(vectors) as vector:
            for row in range(side):
                zero = V.splat(0, ukernel.accumulator, ukernel.lanes)
                tile = [[V.Register(zero) for _ in range(pixels)] for _ in range(side)]
                with T.serial(blocks) as block, T.serial(self.writer.hidden(steps)) as step:
                    fetch(
                        (((index * vectors + vector) * side + row) * blocks + block) * steps + step
                    )
                    first = start + ((block * steps + step) * vectors + vector) * 9 * lanes
                    x = (block * self.slots + index * pixels) * self.block + step * ukernel.depth
                    for column, weight in enumerate(map(V.held, row_of_weights(first, row))):
                        for p, total in enumerate(tile[column]):
                            at = (row * side + column) * self.input_pitch + x + p * self.block
                            ukernel.add_product(total, ukernel.activation(inputs, at), weight)
                for column, p in np.ndindex(side, pixels):
                    at = (row * side + column) * self.sum_pitch + (index * pixels + p) * self.width
                    V.store(sums, at + vector * ukernel.lanes, tile[column][p].get())

    def transform_outputs(
        self, sums: Buffer, chunk: V.Index, panel: V.Index, block: V.Index
    ) -> None:
        dst, m, lanes = self.kernel.dst, self.choice.patch, self.ukernel.lanes
        channel_block = T.Bind(panel * self.choice.blocks + block)
        write = self.writer.writer(channel_block)
        patch = T.alloc_buffer((m * m * self.block,), self.ukernel.accumulator)
        with T.serial(self.patches) as slot:
            with T.serial(self.block // lanes) as half:
                start = slot * self.width + block * self.block + half * lanes

                def read(i: int, j: int) -> Expr:
                    return V.load(sums, (i * self.side + j) * self.sum_pitch + start, lanes)

                for i, j, value in both_axes(self.transform.outputs, self.side, read):
                    V.store(patch, (i * m + j) * self.block + half * lanes, value)
            at = self.origin(chunk, slot)
            height = tirx.min(m, dst.height - at.y) if dst.height % m else m
            width = tirx.min(m, dst.width - at.x) if dst.width % m else m
            with T.serial(height) as i, T.serial(width) as j:
                multiple = V.load(patch, (i * m + j) * self.block, self.block)
                if self.in_bytes:
                    entry = ((channel_block * m + i) * m + j) * self.block
                    multiple -= V.load(self.writer.constants["raised"], entry, self.block)
                    multiple = V.reinterpret("uint32", multiple)
                write(self.true_sum(multiple, channel_block), Pixel(at.image, at.y + i, at.x + j))

    def true_sum(self, multiple: Expr, block: V.Index) -> Expr:
        transform = self.transform
        if not self.kernel.is_integer:
            return multiple * V.splat(1 / transform.factor, "float32", self.block)
        inverse = pow(transform.factor >> transform.shift, -1, 2**32)
        shifted = tirx.reinterpret(
            f"int32x{self.block}", multiple * V.splat(inverse, "uint32", self.block)
        )
        start = V.load(self.writer.constants["starts"], block * self.block, self.block)
        return (shifted >> V.splat(transform.shift, "int32", self.block)) + start
