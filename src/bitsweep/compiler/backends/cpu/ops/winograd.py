"""Winograd F(2,3) and F(4,3) for 3x3 convolutions of stride 1, in float32 and in exact integers.

F(m,3) makes m x m outputs with (m + 2)**2 multiplications per channel pair instead of 9 m**2.
Its matrices are scaled to whole numbers here, so the result is a known multiple of the true sum.
Transformed 8-bit operands fit in int16, and the sums are right modulo 2**32, which recovers them
exactly while they are narrow enough. Operands of 4 bits stay bytes under F(2,3), and so multiply
twice as fast again.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, nth_pixel, offset
from bitsweep.compiler.backends.cpu import costs
from bitsweep.compiler.backends.cpu.dequantize import rounded, unpacked
from bitsweep.compiler.backends.cpu.isa.arithmetic import direct_arithmetic, floats, words
from bitsweep.compiler.backends.cpu.isa.multiply_add import Arithmetic, InstructionSet
from bitsweep.compiler.backends.cpu.ops.winograd_transforms import TRANSFORMS, both_axes
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.backends.interface import Algorithm, Ranked
from bitsweep.compiler.ir.kernel import LARGEST_SMALL, Choice, Conv, Kernel
from bitsweep.compiler.ir.packing import Packing

IN_BYTES = "winograd-bytes"
_LATE_WEIGHT_BYTES_PER_LANE = 10 * 1024
_RAISED_BY = 2 * LARGEST_SMALL[0]
"""Makes transformed bytes unsigned, as their multiplication wants them."""
_OUTPUT_MATRIX = np.array([[2, 1, 1, 0], [0, 1, -1, -2]])


def patch_sizes(kernel: Kernel, isa: InstructionSet) -> list[int]:
    """The sizes m for which F(m,3) computes this kernel, exactly if it is an integer one."""
    conv, window = kernel.conv, kernel.conv.window
    if (window.size, window.stride, window.dilation, conv.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return []
    has_groups = conv.storage and conv.storage.group
    is_narrow = kernel.src.block != kernel.block
    if is_narrow or has_groups or direct_arithmetic(conv, isa).kind == "bf16":
        return []
    if not kernel.is_integer:
        return list(TRANSFORMS)
    if conv.weights != "int8" or not isa.word_pairs:
        return []
    return [m for m, transform in TRANSFORMS.items() if conv.sum_bits + transform.shift <= 32]


def arithmetic(kernel: Kernel, isa: InstructionSet, name: str = "winograd") -> Arithmetic:
    if name == IN_BYTES:
        return direct_arithmetic(replace(kernel.conv, pairs_fit=True), isa)
    return words(isa) if kernel.is_integer else floats(isa)


def patch_count(kernel: Kernel, m: int) -> int:
    return kernel.dst.batch * -(-kernel.dst.height // m) * -(-kernel.dst.width // m)


def late_blocks(kernel: Kernel, choice: Choice, math: Arithmetic) -> int:
    """How many input blocks of weights are transformed at a time, so that they stay cached."""
    block_bytes = (
        (choice.patch + 2) ** 2 * kernel.block * choice.blocks * kernel.block * 4 // math.depth
    )
    limit = max(_LATE_WEIGHT_BYTES_PER_LANE * math.lanes // block_bytes, 1)
    return max(n for n in range(1, limit + 1) if kernel.src.blocks % n == 0)


def _packing(kernel: Kernel, choice: Choice, math: Arithmetic) -> Packing | None:
    if not kernel.conv.storage:
        return None
    steps = kernel.src.blocks * kernel.block // math.depth
    vectors = choice.blocks * kernel.block // math.lanes
    lanes = math.lanes * math.depth
    return Packing(
        kernel.conv.storage, steps, 9 * vectors, lanes, math.depth, kernel.block, repeats=9
    )


def constants(
    kernel: Kernel, choice: Choice, isa: InstructionSet, weights: np.ndarray, _scales: None
) -> dict[str, np.ndarray]:
    """[panel][point][input][output] once transformed, or else [panel][step][vector][tap][lane]."""
    math, width = arithmetic(kernel, isa, choice.algorithm), choice.blocks * kernel.block
    outputs, inputs = weights.shape[:2]
    padding = (0, -outputs % kernel.block), (0, -inputs % kernel.block), (0, 0)
    taps = np.pad(weights.reshape(outputs, inputs, 9), padding)
    if choice.late_weights:
        shape = (-1, width // math.lanes, math.lanes, taps.shape[1] // math.depth, math.depth, 9)
        ordered = taps.reshape(shape).transpose(0, 3, 1, 5, 2, 4).ravel()
        packing = _packing(kernel, choice, math)
        stored = packing.encode(ordered, weights, None) if packing else {"weights": ordered}
        return stored | (
            {"raised": _raised(taps, kernel.block)} if choice.algorithm == IN_BYTES else {}
        )
    matrix = TRANSFORMS[choice.patch].weight_matrix
    points = taps.reshape(-1, 9) @ np.kron(matrix, matrix).T.astype(np.float32)
    panels = points.reshape(-1, width, taps.shape[1], points.shape[1])
    return {"weights": panels.swapaxes(1, 3).ravel()}


def _raised(taps: np.ndarray, block: int) -> np.ndarray:
    """[block][output of a patch][lane]: what raising the inputs adds to the multiples."""
    through = _OUTPUT_MATRIX @ TRANSFORMS[2].weight_matrix
    added = _RAISED_BY * taps.sum(axis=1, dtype=np.int64) @ np.kron(through, through).T
    return np.asarray(added.reshape(-1, block, 4).swapaxes(1, 2).ravel(), np.int32)


def emit(writer: Writer, kernel: Kernel, choice: Choice, isa: InstructionSet) -> None:
    _Winograd(writer, kernel, choice, arithmetic(kernel, isa, choice.algorithm)).emit()


@dataclass
class _Winograd:
    """A task transforms its patches once, then takes each panel of its output channels in turn."""

    writer: Writer
    kernel: Kernel
    choice: Choice
    math: Arithmetic

    def __post_init__(self) -> None:
        choice, self.block = self.choice, self.kernel.block
        self.transform = TRANSFORMS[choice.patch]
        self.side = choice.patch + 2
        self.width = choice.blocks * self.block
        self.total = patch_count(self.kernel, choice.patch)
        self.patches = -(-self.total // choice.chunks)
        self.tiles = -(-self.patches // choice.pixels)
        self.slots = self.tiles * choice.pixels
        self.in_bytes = choice.algorithm == IN_BYTES
        self.operand = "int8" if self.in_bytes else "int16" if self.kernel.is_integer else "float32"
        self.input_type = "uint8" if self.in_bytes else self.operand
        # A spare cache line per point keeps the points of a patch in different cache sets.
        self.input_pitch = (
            self.kernel.src.blocks * self.slots + max(self.math.depth, 2)
        ) * self.block
        self.sum_pitch = self.slots * self.width + self.block

    def emit(self) -> None:
        choice, points = self.choice, self.side**2
        panels = self.kernel.dst.blocks // choice.blocks // choice.parts
        work = self.kernel.multiply_adds // self.math.lanes
        with V.tasks(choice.chunks * choice.parts, work) as task:
            chunk, part = T.Bind(task // choice.parts), T.Bind(task % choice.parts)
            inputs = T.alloc_buffer((points * self.input_pitch,), self.input_type)
            sums = T.alloc_buffer((points * self.sum_pitch,), self.math.accumulator)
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
        lanes = min(self.block, self.math.lanes * self.math.depth)
        with T.serial(self.block // lanes) as part:
            emit_one(part * lanes, lanes)

    def transform_inputs(self, inputs: Buffer, chunk: V.Index) -> None:
        src, dst, m = self.kernel.src, self.kernel.dst, self.choice.patch
        top, left = self.kernel.window.padding[:2]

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
                    value = V.load(self.writer.source, rows[i] + columns[j] + lane, lanes)
                    return V.cast(self.input_type, rounded(value, self.kernel.conv.rounding))

                start = (block * self.slots + slot) * self.block + lane
                for i, j, value in both_axes(self.transform.inputs, self.side, read):
                    raised = value + V.like(value, _RAISED_BY) if self.in_bytes else value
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
        math, pixels, (first, count) = self.math, self.choice.pixels, blocks
        steps = self.block // math.depth
        with T.serial(self.side**2) as point, T.serial(self.tiles) as index:
            start = point * self.sum_pitch + index * pixels * self.width
            offsets = range(0, self.width, math.lanes)
            positions = [[start + p * self.width + at for at in offsets] for p in range(pixels)]
            zero = V.splat(0, math.accumulator, math.lanes)
            tile = [
                [V.Register(V.load(sums, at, math.lanes) if resume else zero) for at in row]
                for row in positions
            ]
            with T.serial(count) as block:
                each_block((point * self.tiles + index) * count + block)
                with T.serial(steps) as step:
                    slot = (first + block) * self.slots + index * pixels
                    x = point * self.input_pitch + slot * self.block + step * math.depth
                    w = weight_offset(point) + (block * self.block + step * math.depth) * self.width
                    math.step(tile, inputs, [x + p * self.block for p in range(pixels)], weights, w)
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
        if packing := _packing(self.kernel, self.choice, self.math):
            taps = unpacked(self.writer, packing, self.kernel.conv.weights, panel)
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
        math, total, points = self.math, self.kernel.src.blocks, self.side**2
        blocks = late_blocks(self.kernel, self.choice, math)
        slab, lanes = blocks * self.block * self.width, math.lanes * math.depth
        pitch = slab + max(math.depth, 2) * self.block
        weights = T.alloc_buffer((points * pitch,), self.operand)
        taps, first, stored = self.late_weights(panel)
        stored_slab = stored // (total // blocks)
        with T.serial(points * self.sum_pitch // self.block) as i:
            V.store(sums, i * self.block, V.splat(0, math.accumulator, self.block))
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
            ahead += stored if self.kernel.conv.storage else stored_slab
            fetch = self.prefetcher(ahead, stored_slab, points * self.tiles * blocks)
            buffers = inputs, weights, sums
            self.multiply(buffers, (part * blocks, blocks), lambda p: p * pitch, fetch, True)

    def multiply_in_registers(self, inputs: Buffer, sums: Buffer, panel: V.Index) -> None:
        """With few patches, storing a transformed weight takes longer than its multiplications.

        The panel is read once for each row of points, whose sums make up the register tile.
        """
        math, pixels, side = self.math, self.choice.pixels, self.side
        blocks, steps = self.kernel.src.blocks, self.block // math.depth
        lanes, vectors = math.lanes * math.depth, self.width // math.lanes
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
                zero = V.splat(0, math.accumulator, math.lanes)
                tile = [[V.Register(zero) for _ in range(pixels)] for _ in range(side)]
                with T.serial(blocks) as block, T.serial(self.writer.hidden(steps)) as step:
                    fetch(
                        (((index * vectors + vector) * side + row) * blocks + block) * steps + step
                    )
                    first = start + ((block * steps + step) * vectors + vector) * 9 * lanes
                    x = (block * self.slots + index * pixels) * self.block + step * math.depth
                    for column, weight in enumerate(map(V.held, row_of_weights(first, row))):
                        for p, total in enumerate(tile[column]):
                            at = (row * side + column) * self.input_pitch + x + p * self.block
                            math.add_product(total, math.activation(inputs, at), weight)
                for column, p in np.ndindex(side, pixels):
                    at = (row * side + column) * self.sum_pitch + (index * pixels + p) * self.width
                    V.store(sums, at + vector * math.lanes, tile[column][p].get())

    def transform_outputs(
        self, sums: Buffer, chunk: V.Index, panel: V.Index, block: V.Index
    ) -> None:
        dst, m, lanes = self.kernel.dst, self.choice.patch, self.math.lanes
        channel_block = T.Bind(panel * self.choice.blocks + block)
        write = self.writer.writer(channel_block)
        patch = T.alloc_buffer((m * m * self.block,), self.math.accumulator)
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
                    own = ((channel_block * m + i) * m + j) * self.block
                    multiple -= V.load(self.writer.constants["raised"], own, self.block)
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


def _with_patch(
    kernel: Kernel, isa: InstructionSet, threads: int, patch: int, name: str = "winograd"
) -> Iterator[Ranked]:
    math, total = arithmetic(kernel, isa, name), patch_count(kernel, patch)
    inputs, outputs = kernel.src.blocks * kernel.block, kernel.dst.blocks * kernel.block
    points, itemsize = (patch + 2) ** 2, 4 // math.depth
    operand_lanes = math.lanes * math.depth
    for pixels, blocks in costs.register_tiles(kernel, isa, math):
        if pixels > total:
            continue
        panels = kernel.dst.blocks // blocks
        splits = {1, max(n for n in range(1, threads + 1) if panels % n == 0)}
        sizes = {pixels * tiles for tiles in (1, 2, 3, 4, 5, 6, 8, 10, 12, 16)}
        counts = {-(-total // size) for size in sizes}
        for chunks in sorted(counts | {min(costs.round_up(n, threads), total) for n in counts}):
            patches = -(-total // chunks)
            slots = costs.round_up(patches, pixels)
            if patches > max(sizes) or (chunks - 1) * patches >= total:
                continue
            steps = chunks * slots // pixels * panels * points * inputs / math.depth
            input_bytes = points * slots * inputs * itemsize
            multiply = steps * costs.step_time(kernel, math, pixels, blocks)
            spilled = max(input_bytes - 2 * costs.CACHE_BYTES_PER_LANE * isa.lanes, 0)
            multiply += costs.SPILLED_BYTE * chunks * panels * spilled
            finish = chunks * patches * points * outputs / math.lanes * costs.OUTPUT_TRANSFORM
            for parts in splits:
                vectors = points * inputs / min(operand_lanes, 2 * math.lanes)
                prepare = chunks * parts * slots * vectors * costs.INPUT_TRANSFORM
                time = (multiply + finish + prepare) * costs.imbalance(chunks * parts, threads)
                choice = Choice(name, pixels, blocks, chunks, False, patch, parts)
                transformed = points * inputs * outputs
                # Between two runs of late weights, the sums are stored and loaded again.
                run = late_blocks(kernel, choice, math) * kernel.block / math.depth
                transforming = chunks * transformed / operand_lanes * costs.WEIGHT_TRANSFORM
                late = transforming + (costs.LATE_WEIGHTS + 2 / run) * multiply
                raw_bytes = kernel.weight_bytes
                yield costs.overlapped(time + late, raw_bytes), replace(choice, late_weights=True)
                if blocks == 1 and costs.ROW_TRANSFORM <= pixels * (patch + 2) <= isa.registers - 8:
                    rows = chunks * slots // pixels * (patch + 2) * inputs * outputs / operand_lanes
                    fused = rows * (pixels * (patch + 2) * math.cost + costs.ROW_TRANSFORM)
                    fused = (fused + finish + prepare) * costs.imbalance(chunks * parts, threads)
                    in_registers = replace(choice, late_weights=True, in_registers=True)
                    yield costs.overlapped(fused, raw_bytes), in_registers
                if not kernel.is_integer and not kernel.conv.storage:
                    reads = chunks if 4 * transformed > costs.SHARED_CACHE_BYTES else 1
                    time += costs.SHARED_BYTE * chunks * transformed
                    yield costs.overlapped(time, 4 * transformed * reads), choice


def _choices(kernel: Kernel, isa: InstructionSet, threads: int) -> Iterator[Ranked]:
    if isinstance(kernel.op, Conv) and not kernel.is_only_bit_serial:
        for patch in patch_sizes(kernel, isa):
            yield from _with_patch(kernel, isa, threads, patch)


def _byte_choices(kernel: Kernel, isa: InstructionSet, threads: int) -> Iterator[Ranked]:
    is_small = (
        isinstance(kernel.op, Conv) and kernel.conv.is_small and not kernel.is_only_bit_serial
    )
    if is_small and isa.byte_pairs and 2 in patch_sizes(kernel, isa):
        yield from _with_patch(kernel, isa, threads, 2, IN_BYTES)


def _multiply_adds(kernel: Kernel, choice: Choice) -> int:
    points = patch_count(kernel, choice.patch) * (choice.patch + 2) ** 2
    return points * kernel.src.channels * kernel.dst.channels


ALGORITHM = Algorithm(
    _choices, emit, (), constants, arithmetic, _multiply_adds, needs_pass="use_winograd"
)
BYTE_ALGORITHM = replace(
    ALGORITHM, choices=_byte_choices, arithmetic=partial(arithmetic, name=IN_BYTES)
)
