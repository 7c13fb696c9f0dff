"""Convolution and dense layers as a matrix product over tiles in shared memory.

A block of threads makes a tile of pixels by channels. Stage by stage it copies a slice of the
inputs under those pixels, and of the weights, and each thread multiplies its part into registers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from tvm import tirx
from tvm.ir import Call, Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import corner_of, nth_pixel, offset
from bitsweep.compiler.backends.cuda.grid import Block, Gpu, blocks
from bitsweep.compiler.backends.cuda.writer import CudaWriter, stored_position
from bitsweep.compiler.backends.interface import Algorithm, Multiplier, Ranked
from bitsweep.compiler.backends.patterns import CONVOLUTION, DENSE, computed_weights
from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.ir.kernel import Choice, Conv, Kernel
from bitsweep.compiler.ir.layout import NARROW_CHANNELS
from bitsweep.compiler.ir.panels import weight_rows
from bitsweep.formats import FORMATS
from bitsweep.support.errors import BitsweepError

_SIGN_BITS = -0x7F7F7F80
_CHANNELS_PER_THREAD = 4
_MOST_THREADS = 256
_SHARED_READ, _GLOBAL_READ = 2, 12
"""In multiply-adds. They are estimates: neither has been measured on a GPU."""
_BUSY_THREADS = 2**16
"""With fewer than about this many, a large GPU has idle cores."""


@dataclass(frozen=True)
class _Tiling:
    """A tile is `chunks` threads of `pixels` each high, and `blocks` of channels wide."""

    kernel: Kernel
    choice: Choice

    @property
    def depth(self) -> int:
        """The inputs in one step: a word of bytes, or one float."""
        return 4 if self.kernel.is_integer else 1

    @property
    def stage(self) -> int:
        """Steps. A stage of floats is a block of channels, which never straddles a group."""
        return 8 if self.kernel.is_integer else self.kernel.dst.block

    @property
    def run(self) -> int:
        """The steps under one row of the window, in one block of channels."""
        return -(-self.kernel.conv.window.size[1] * self.kernel.src.block // self.depth)

    @property
    def steps(self) -> int:
        return self.kernel.src.blocks * self.kernel.conv.window.size[0] * self.run

    @property
    def stages(self) -> int:
        return -(-self.steps // self.stage)

    @property
    def height(self) -> int:
        return self.choice.pixels * self.choice.chunks

    @property
    def width(self) -> int:
        return self.choice.blocks * self.kernel.dst.block

    @property
    def threads(self) -> int:
        return self.choice.chunks * self.width // _CHANNELS_PER_THREAD

    @property
    def tiles(self) -> int:
        return -(-self.kernel.dst.pixels // self.height)

    @property
    def panels(self) -> int:
        return self.kernel.dst.blocks // self.choice.blocks


def _choices(kernel: Kernel, _gpu: Gpu, _threads: int) -> list[Ranked]:
    """By a rough count of what a thread multiplies and moves, and of the threads that are idle."""

    def time(tiling: _Tiling) -> float:
        pixels, threads = tiling.choice.pixels, tiling.tiles * tiling.panels * tiling.threads
        copied = (tiling.height + tiling.width) / tiling.threads
        shared = _SHARED_READ * (pixels + _CHANNELS_PER_THREAD)
        each = pixels * _CHANNELS_PER_THREAD + shared + _GLOBAL_READ * copied
        return each * max(threads, _BUSY_THREADS)

    if not isinstance(kernel.op, Conv):
        return []
    sizes = product(
        (1, 2, 4, 8), (n for n in (1, 2, 4, 8) if kernel.dst.blocks % n == 0), (1, 4, 8, 16, 32)
    )
    tilings = (_Tiling(kernel, Choice("tiled", *each)) for each in sizes)
    return [(time(each), each.choice) for each in tilings if each.threads <= _MOST_THREADS]


def constants(
    kernel: Kernel, choice: Choice, _gpu: Gpu, weights: np.ndarray, scales: np.ndarray | None
) -> dict[str, np.ndarray]:
    """The weights are [panel][step][channel]. Each stage has one offset and scale a channel."""
    tiling, conv, storage = _Tiling(kernel, choice), kernel.conv, kernel.conv.storage
    for name in (conv.weights, conv.rounding, storage and storage.format):
        if name in FORMATS and not FORMATS[name].on_cuda:
            raise BitsweepError(
                f"There is no CUDA kernel for {name}. Use fp32, fp16, int8 or w4g32."
            )

    def by_stage(values: np.ndarray) -> np.ndarray:
        rows = weight_rows(kernel, values, tiling.width, tiling.depth)
        rows = np.pad(rows, ((0, 0), (0, -tiling.steps % tiling.stage), (0, 0), (0, 0)))
        return np.ascontiguousarray(rows).reshape(-1, tiling.stage, tiling.width * tiling.depth)

    ordered = by_stage(weights)
    if kernel.is_integer:
        return {"weights": ordered.view(np.int32).ravel()}
    if not storage or storage.format != "integer":
        return {"weights": ordered.astype(np.float16 if storage else np.float32).ravel()}
    lowest = ordered.min(axis=1, keepdims=True)
    codes = (ordered - lowest).astype(np.uint8)
    if codes.max() < 16:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    tables = {"offsets": lowest.astype(np.int8 if abs(lowest).max() < 128 else np.int16).ravel()}
    if scales is not None:
        tables["scales"] = by_stage(scales)[:, 0].astype(storage.scales).ravel()
    return {"weights": codes.ravel(), **tables}


def _emit(writer: CudaWriter, kernel: Kernel, choice: Choice, gpu: Gpu) -> None:
    tiling, dst = _Tiling(kernel, choice), kernel.dst
    dtype = "int32" if kernel.is_integer else "float32"
    across = tiling.width // _CHANNELS_PER_THREAD
    # An odd pitch spreads a stage's steps over the banks of shared memory.
    pitch, pixels, channels = tiling.height | 1, range(choice.pixels), range(_CHANNELS_PER_THREAD)
    words = _as_words(writer)
    with blocks(tiling.tiles * tiling.panels, tiling.threads, gpu.is_real) as block:
        tile, panel = block.index // tiling.panels, block.index % tiling.panels
        inputs = block.shared(tiling.stage * pitch, dtype)
        weights = block.shared(tiling.stage * tiling.width, dtype)
        sums = block.private(choice.pixels * _CHANNELS_PER_THREAD, dtype)
        cell = block.private(1, "float32")
        with block.threads() as thread:
            for index in range(choice.pixels * _CHANNELS_PER_THREAD):
                sums.set(thread, index, tirx.const(0, dtype))
        with T.serial(tiling.stages) as stage:
            with block.threads() as thread:
                with _shared_out(block, thread, tiling.stage * tiling.height) as index:
                    row, step = index // tiling.stage, index % tiling.stage
                    at = tile * tiling.height + row, stage * tiling.stage + step
                    V.store(inputs, step * pitch + row, _input(writer, words, tiling, *at))
                with _shared_out(block, thread, tiling.stage * tiling.width) as index:
                    weight = _weight(writer, tiling, panel * tiling.stages + stage, index)
                    V.store(weights, index, weight)
            with block.threads() as thread, T.unroll(tiling.stage) as step:
                for p, c in product(pixels, channels):
                    x = inputs[step * pitch + thread // across + p * choice.chunks]
                    w = weights[step * tiling.width + thread % across * _CHANNELS_PER_THREAD + c]
                    total = sums.get(thread, p * _CHANNELS_PER_THREAD + c)
                    total = block.byte_dot(total, x, w) if kernel.is_integer else total + x * w
                    sums.set(thread, p * _CHANNELS_PER_THREAD + c, total)
        with block.threads() as thread, T.unroll(choice.pixels) as p:
            index = tile * tiling.height + thread // across + p * choice.chunks
            with V.when(index < dst.pixels), T.unroll(_CHANNELS_PER_THREAD) as c:
                channel = panel * tiling.width + thread % across * _CHANNELS_PER_THREAD + c
                total = sums.get(thread, p * _CHANNELS_PER_THREAD + c)
                if kernel.is_integer:
                    total = total + writer.constants["starts"][channel]
                writer.write(
                    cell, thread, total, channel, nth_pixel(index, dst.batch, dst.height, dst.width)
                )
        if dst.has_halo:
            _fill_halo(writer, block, tiling.tiles * tiling.panels)


@contextmanager
def _shared_out(block: Block, thread: Expr, count: int) -> Iterator[Expr]:
    """This thread's part of `count` places, beside those of its neighbours."""
    with T.unroll(-(-count // block.size)) as turn, V.when(turn * block.size + thread < count):
        yield turn * block.size + thread


def _as_words(writer: CudaWriter) -> Buffer | None:
    """Whole blocks of bytes are aligned, and can be read four at a time."""
    src = writer.kernel.src
    if not writer.kernel.is_integer or src.block <= NARROW_CHANNELS:
        return None
    return T.decl_buffer((src.count // 4,), "int32", data=writer.source.data)


def _input(
    writer: CudaWriter, words: Buffer | None, tiling: _Tiling, index: Expr, step: Expr
) -> Expr:
    """Places past the end repeat the last. Their pixels are not stored, and their weights are 0."""
    kernel = writer.kernel
    src, dst, window = kernel.src, kernel.dst, kernel.conv.window
    pixel = nth_pixel(tirx.min(index, dst.pixels - 1), dst.batch, dst.height, dst.width)
    step = tirx.min(step, tiling.steps - 1)
    row, along = step // tiling.run, step % tiling.run * tiling.depth
    down = row % window.size[0] * window.dilation[0] * src.pitch * src.block
    right = along // src.block * window.dilation[1] * src.block + along % src.block
    at = offset(src, row // window.size[0], corner_of(window, pixel)) + down + right
    if not kernel.is_integer:
        value = writer.source[at]
        return tirx.Cast("float32", tirx.Cast("float16", value)) if kernel.conv.rounding else value
    if words is not None:
        return words[at // 4] ^ _SIGN_BITS
    parts = [
        tirx.Cast("uint32", writer.source[at + i]) << tirx.const(8 * i, "uint32") for i in range(4)
    ]
    return tirx.reinterpret("int32", sum(parts[1:], parts[0])) ^ _SIGN_BITS


def _weight(writer: CudaWriter, tiling: _Tiling, stage: Expr, index: Expr) -> Expr:
    """Narrow weights are widened on their way into shared memory."""
    tables, size = writer.constants, tiling.stage * tiling.width
    stored, at = tables["weights"], stage * size + index
    if "offsets" not in tables:
        return stored[at] if writer.kernel.is_integer else tirx.Cast("float32", stored[at])
    code = tirx.Cast("int32", stored[at])
    if int(stored.shape[0]) < tiling.panels * tiling.stages * size:
        code = tirx.Cast("int32", stored[at // 2]) >> index % 2 * 4 & 15
    entry = stage * tiling.width + index % tiling.width
    value = tirx.Cast("float32", code + tirx.Cast("int32", tables["offsets"][entry]))
    return value * tirx.Cast("float32", tables["scales"][entry]) if "scales" in tables else value


def _fill_halo(writer: CudaWriter, block: Block, count: int) -> None:
    dst = writer.kernel.dst
    positions = dst.count // dst.block
    with block.threads() as thread, T.serial(-(-positions // (count * block.size))) as turn:
        position = (turn * count + block.index) * block.size + thread
        is_inside = stored_position(dst, position * dst.block)[2]
        is_halo = tirx.all(position < positions, tirx.Not(is_inside))
        with V.when(is_halo), T.serial(dst.block) as lane:
            writer.write_halo(position * dst.block + lane)


def _arithmetic(kernel: Kernel, _gpu: Gpu) -> Multiplier:
    # dp4a takes signed bytes.
    signed = Multiplier("int8 dot product (dp4a)", kind="int8", lowered_by=128)
    return signed if kernel.is_integer else Multiplier("float32 multiply-add", kind="fp32")


def _refusal(graph: Graph, call: Call) -> str | None:
    is_grouped = call.attrs.groups > 1
    return (
        "bitsweep has no CUDA kernel for this form" if is_grouped else computed_weights(graph, call)
    )


_PATTERNS = replace(CONVOLUTION, refusal=_refusal), DENSE
ALGORITHM = Algorithm(_choices, _emit, _PATTERNS, constants, _arithmetic)
