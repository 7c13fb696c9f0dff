"""The choices that a kernel has, ranked by a rough model of their time.

Times are in vector multiply-adds. The first choice is the rule's; the tuner measures the next few.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from math import prod

from bitsweep.compiler.kernels.cpu import depthwise, one_row, winograd
from bitsweep.compiler.kernels.cpu.arithmetic import (
    direct_arithmetic,
    floats,
    lane_arithmetic,
    population_counts,
)
from bitsweep.compiler.kernels.cpu.isa import InstructionSet
from bitsweep.compiler.kernels.cpu.multiply_add import Arithmetic
from bitsweep.compiler.kernels.cpu.tiles import is_linear, tile_count
from bitsweep.compiler.kernels.layout import Layout, block_size
from bitsweep.compiler.kernels.spec import (
    Algorithm,
    Choice,
    Concat,
    Conv,
    Kernel,
    Normalize,
    Pool,
    Product,
)

_CACHE_BYTES_PER_LANE = 24 * 1024
"""What a task may keep rereading: part of the level-2 cache that comes with such vectors."""
_SHARED_CACHE_BYTES = 4 * 2**20
_STREAMED_BYTE = 0.68
"""The time to bring one byte of weights from memory."""
_UNPACKED_VECTOR = 5
_ADDRESS_REGISTERS = 8
_MOST_PIXELS = 14
_TRANSFORM_STEP = 16
"""The time to make one row of Winograd's weights in registers."""
_WITHIN_REACH = 1.8
"""Machines differ enough that an algorithm this much slower by the model may still win."""

_Ranked = tuple[float, Choice]


@cache
def ranked_choices(
    kernel: Kernel, isa: InstructionSet, threads: int, with_winograd: bool
) -> tuple[Choice, ...]:
    """The best first, then the best of each other family, then the rest."""
    op = kernel.op
    if isinstance(op, Normalize):
        return (Choice("normalize", chunks=min(threads, kernel.dst.pixels)),)
    if isinstance(op, Pool | Concat):
        algorithm: Algorithm = "window" if isinstance(op, Pool) else "concat"
        return tuple(Choice(algorithm, chunks=n) for n in _row_chunks(kernel.dst, threads))
    if kernel.dst.pixels == 1 and not kernel.dst.has_halo and one_row.takes(kernel):
        widths = (n for n in (4, 3, 2, 1) if kernel.dst.blocks % n == 0)
        return tuple(Choice("one-row", 1, blocks) for blocks in widths)
    if isinstance(op, Product):
        options = list(_product(kernel, op, isa, threads))
    elif op.source_bits:
        options, with_winograd = list(_bit_serial(kernel, isa, threads)), False
    else:
        options = list((_depthwise if kernel.is_depthwise else _direct)(kernel, isa, threads))
    if with_winograd and isinstance(op, Conv):
        for patch in winograd.patch_sizes(kernel, isa):
            options += _winograd(kernel, isa, threads, patch)
    options.sort(key=lambda option: option[0])
    families: dict[object, Choice] = {}
    repeats: Counter[object] = Counter()
    varied = []
    for time, choice in options:
        family = replace(choice, pixels=1, blocks=1, chunks=1, wraps=False, parts=1)
        if time < _WITHIN_REACH * options[0][0]:
            families.setdefault(family, choice)
        # Each repeat of a family or of a tile ranks lower, so that a few trials cover much.
        tile = family, choice.pixels, choice.blocks
        varied.append((time * 1.06 ** repeats[family] * 1.02 ** repeats[tile], choice))
        repeats.update([family, tile])
    varied.sort(key=lambda option: option[0])
    return tuple(dict.fromkeys([*families.values(), *(choice for _, choice in varied)]))


def _tiles(kernel: Kernel, isa: InstructionSet, math: Arithmetic) -> Iterator[tuple[int, int]]:
    """Every (pixels, blocks) whose accumulators and operands fit in the registers."""
    for blocks in (n for n in range(1, 9) if kernel.dst.blocks % n == 0):
        vectors = blocks * block_size() // math.lanes
        for pixels in range(1, _MOST_PIXELS + 1):
            if (
                math.spread * pixels * vectors + min(pixels, vectors) + 1 + math.scratch
                <= isa.registers
            ):
                yield pixels, blocks


def _step_time(math: Arithmetic, pixels: int, blocks: int) -> float:
    vectors, pixels = blocks * block_size() // math.lanes, _round_up(pixels, math.together)
    busy = max(max(pixels * vectors, math.pipeline) * math.cost, 1.3 * (pixels + vectors))
    return busy + 0.04 * math.lanes * vectors + 0.08 * pixels + 0.3


def _imbalance(tasks: int, threads: int) -> float:
    return -(-tasks // threads) * threads / tasks


def _overlapped(compute: float, weight_bytes: int) -> float:
    """Prefetching hides most of the shorter of the two."""
    stream = _STREAMED_BYTE * weight_bytes
    return max(compute, stream) + 0.3 * min(compute, stream)


def _round_up(value: float, multiple: int) -> int:
    return int(-(-value // multiple)) * multiple


def _row_chunks(dst: Layout, threads: int) -> list[int]:
    """Ways to cut the rows, for a kernel that treats each block alone; the likeliest first."""
    rows = dst.batch * dst.height
    # Threads that split the rows as the kernels before did find their source in their own cache.
    counts = [threads * dst.batch, 1, 4 * threads]
    if dst.height == dst.width == 1:
        counts.insert(0, rows)
    elif rows < _MOST_PIXELS * threads and _imbalance(dst.blocks, threads) < 1.1:
        counts.insert(0, 1)
    return list(dict.fromkeys(min(count, rows) for count in counts))


def _depthwise(kernel: Kernel, isa: InstructionSet, threads: int) -> Iterator[_Ranked]:
    math, taps = lane_arithmetic(kernel.conv, isa), depthwise.held_taps(kernel)
    free = (isa.registers - taps - 1 - math.scratch) // math.spread
    most = min(free, kernel.dst.width, _MOST_PIXELS + 2)
    for pixels in range(1, most + 1):
        each = taps * max(pixels, math.pipeline - 2) + 0.5 * (pixels + 2 * taps) + 4
        for rank, chunks in enumerate(_row_chunks(kernel.dst, threads)):
            time = -(-kernel.dst.width // pixels) * each * 1.02**rank
            yield time, Choice("depthwise", pixels, chunks=chunks)


def _product(kernel: Kernel, op: Product, isa: InstructionSet, threads: int) -> Iterator[_Ranked]:
    math, (*batch, rows) = floats(isa), op.shape
    for pixels, blocks in _tiles(kernel, isa, math):
        tiles, panels = -(-rows // pixels), kernel.dst.blocks // blocks
        for chunks in {1, min(threads, tiles)} if pixels <= rows else ():
            time = panels * (
                tiles * _step_time(math, pixels, blocks) + chunks * blocks * block_size()
            )
            time *= _imbalance(prod(batch) * chunks * panels, threads)
            yield time, Choice("product", pixels, blocks, chunks)


def _walks(kernel: Kernel, pixels: int) -> Iterator[bool]:
    """Whether tiles of this many pixels may stay within rows (False), or run across them."""
    dst = kernel.dst
    if pixels <= dst.width:
        yield False
    is_addressable = pixels <= _ADDRESS_REGISTERS or is_linear(kernel)
    if pixels <= dst.pixels and dst.width % pixels and is_addressable:
        yield True


def _bit_serial(kernel: Kernel, isa: InstructionSet, threads: int) -> Iterator[_Ranked]:
    math, dst = population_counts(isa), kernel.dst
    for pixels, blocks in _tiles(kernel, isa, math):
        for wraps in _walks(kernel, pixels):
            tiles, panels = tile_count(dst, pixels, wraps), dst.blocks // blocks
            time = tiles * panels * (_step_time(math, pixels, blocks) + wraps * pixels / 4)
            for rank, chunks in enumerate({min(n, tiles): 0 for n in (threads * dst.batch, 1)}):
                choice = Choice("bit-serial", pixels, blocks, chunks, wraps)
                yield time * _imbalance(chunks * panels, threads) * 1.02**rank, choice


def _direct(kernel: Kernel, isa: InstructionSet, threads: int) -> Iterator[_Ranked]:
    src, dst, conv = kernel.src, kernel.dst, kernel.conv
    math = direct_arithmetic(conv, isa)
    weight_bytes, source_bytes = kernel.weight_bytes, kernel.source_bytes
    unpacks = conv.storage and math.kind != "bf16"
    unpacking = _UNPACKED_VECTOR * kernel.weight_count / (math.lanes * math.depth) if unpacks else 0
    cached = max(-(-source_bytes // (_CACHE_BYTES_PER_LANE * isa.lanes)), 1)
    for pixels, blocks in _tiles(kernel, isa, math):
        for wraps in _walks(kernel, pixels):
            tiles, panels = tile_count(dst, pixels, wraps), dst.blocks // blocks
            inputs = min(src.channels, max(src.channels // conv.groups, blocks * block_size()))
            steps = inputs * conv.window.taps / math.depth
            each = steps * _step_time(math, pixels, blocks) + (10 * pixels if wraps else 0) + 20
            by_rows = _round_up(cached, threads)
            for chunks in {min(n, tiles) for n in (1, cached, by_rows, 2 * by_rows, 4 * by_rows)}:
                # Threads share whichever operand they do not split, and big chunks leave the cache.
                reread = source_bytes * (panels if chunks < cached else 0) / 4
                shared = weight_bytes * chunks + source_bytes * max(threads / chunks, 1)
                time = (tiles * panels * each + chunks * unpacking) * _imbalance(
                    chunks * panels, threads
                )
                time = _overlapped(time + 0.1 * (shared + reread), weight_bytes)
                choice = Choice("direct", pixels, blocks, chunks, wraps)
                yield time, choice
                if chunks > 1 and panels % threads == 0 and threads > 1:
                    yield 1.02 * time, replace(choice, parts=threads)
                is_cached = weight_bytes < _CACHE_BYTES_PER_LANE * isa.lanes
                if panels > 1 and is_cached and chunks == min(by_rows, tiles):
                    yield 1.01 * time, replace(choice, panels_inside=True)
                if not kernel.is_integer and inputs > 4 * block_size() and dst.pixels > 1:
                    yield 0.97 * time, replace(choice, fetches_source=True)


def _winograd(kernel: Kernel, isa: InstructionSet, threads: int, patch: int) -> Iterator[_Ranked]:
    math, total = winograd.arithmetic(kernel, isa), winograd.patch_count(kernel, patch)
    inputs, outputs = kernel.src.blocks * block_size(), kernel.dst.blocks * block_size()
    points, itemsize = (patch + 2) ** 2, 4 // math.depth
    operand_lanes = math.lanes * math.depth
    for pixels, blocks in _tiles(kernel, isa, math):
        if pixels > total:
            continue
        panels = kernel.dst.blocks // blocks
        splits = {1, max(n for n in range(1, threads + 1) if panels % n == 0)}
        sizes = {pixels * tiles for tiles in (1, 2, 3, 4, 5, 6, 8, 10, 12, 16)}
        counts = {-(-total // size) for size in sizes}
        for chunks in sorted(counts | {min(_round_up(n, threads), total) for n in counts}):
            patches = -(-total // chunks)
            slots = _round_up(patches, pixels)
            if patches > max(sizes) or (chunks - 1) * patches >= total:
                continue
            steps = chunks * slots // pixels * panels * points * inputs / math.depth
            input_bytes = points * slots * inputs * itemsize
            multiply = steps * _step_time(math, pixels, blocks)
            multiply += (
                0.06 * chunks * panels * max(input_bytes - 2 * _CACHE_BYTES_PER_LANE * isa.lanes, 0)
            )
            finish = chunks * patches * points * outputs / math.lanes * 10
            for parts in splits:
                prepare = chunks * parts * slots * points * inputs / operand_lanes * 9
                time = (multiply + finish + prepare) * _imbalance(chunks * parts, threads)
                choice = Choice("winograd", pixels, blocks, chunks, False, patch, parts)
                transformed = points * inputs * outputs
                # Between two runs of late weights, the sums are stored and loaded again.
                run = winograd.late_blocks(kernel, choice, math) * block_size() / math.depth
                late = chunks * transformed / operand_lanes * 3.5 + (0.04 + 2 / run) * multiply
                raw_bytes = kernel.weight_bytes
                yield _overlapped(time + late, raw_bytes), replace(choice, late_weights=True)
                if blocks == 1 and _TRANSFORM_STEP <= pixels * (patch + 2) <= isa.registers - 8:
                    rows = chunks * slots // pixels * (patch + 2) * inputs * outputs / operand_lanes
                    fused = rows * (pixels * (patch + 2) * math.cost + _TRANSFORM_STEP)
                    fused = (fused + finish + prepare) * _imbalance(chunks * parts, threads)
                    in_registers = replace(choice, late_weights=True, in_registers=True)
                    yield _overlapped(fused, raw_bytes), in_registers
                if not kernel.is_integer and not kernel.conv.storage:
                    reads = chunks if 4 * transformed > _SHARED_CACHE_BYTES else 1
                    time += 0.1 * chunks * transformed
                    yield _overlapped(time, 4 * transformed * reads), choice
